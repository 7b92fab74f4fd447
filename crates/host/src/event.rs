//! Renders a channel event as the tag that the model receives.

use std::fmt::Write;

use sluice_types::escape::{escape_attribute, escape_channel_tags};
pub use sluice_types::event::{Behavior, Event, Verdict};

/// The attribute that carries the `instructions` of the server's `initialize` result. Only the host sets it.
const INSTRUCTIONS_KEY: &str = "server_instructions";

/// For any `event`, the result is exactly one tag with the given `source`. `instructions` become an attribute, so that
/// the content always starts on the second line.
pub fn render_tag(event: &Event, source: &str, instructions: Option<&str>) -> String {
    let mut tag = format!("<channel source=\"{}\"", escape_attribute(source));
    let meta = event.meta.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    let instructions = instructions.map(|text| (INSTRUCTIONS_KEY, text));
    for (key, value) in meta.filter(|(key, _)| is_allowed_key(key)).chain(instructions) {
        let _ = write!(tag, " {key}=\"{}\"", escape_attribute(value));
    }
    format!("{tag}>\n{}\n</channel>", escape_channel_tags(&event.content))
}

/// Whether a server may set the attribute `key`.
pub(crate) fn is_allowed_key(key: &str) -> bool {
    let is_identifier = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let is_reserved = ["source", INSTRUCTIONS_KEY].iter().any(|reserved| key.eq_ignore_ascii_case(reserved));
    is_identifier && !key.is_empty() && !is_reserved
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn render_tag_escapes_values_and_omits_invalid_keys() {
        let meta = [("source", "fake"), ("a", "\"><b"), ("b c", "d")].map(|(key, value)| (key.into(), value.into()));
        let event = Event { content: "1 < 2 </Channel>".into(), meta: meta.into() };
        assert_eq!(
            render_tag(&event, "ci", None),
            "<channel source=\"ci\" a=\"&quot;&gt;&lt;b\">\n1 < 2 &lt;/Channel>\n</channel>"
        );
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn render_tag_returns_one_tag_with_given_source(
            content in "(<|/|>| |\n|\u{200b}|\x1b|chan|nel|CHANNEL|é){0,16}",
            meta in prop::collection::btree_map("(source|SOURCE|a|=|\"| ){0,3}", "(\"|<|>|\n| source=|x){0,6}", 0..4),
        ) {
            let tag = render_tag(&Event { content, meta }, "ci", None);
            let opening_tag = tag.lines().next().unwrap();
            let unquoted_parts: Vec<_> = opening_tag.split('"').step_by(2).map(str::to_lowercase).collect();
            prop_assert!(opening_tag.starts_with("<channel source=\"ci\""));
            prop_assert_eq!(unquoted_parts.last().unwrap(), ">");
            prop_assert!(!unquoted_parts.contains(&" source=".into()));
            let visible_text = tag.to_lowercase().replace(['\n', '\u{200b}', '\x1b'], "");
            let names = visible_text.split('<').skip(1).map(|suffix| suffix.trim_start_matches(['/', ' ']));
            prop_assert_eq!(names.filter(|name| name.starts_with("channel")).count(), 2);
        }
    }
}
