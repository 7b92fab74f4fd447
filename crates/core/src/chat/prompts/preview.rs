//! Formats a tool call's input for an approver. Every key and value is shown, as literal text. No I/O.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use sluice_types::text::is_invisible;

use crate::chat::markdown::{RichText, Style};

/// The keys that hold the text before and after an edit.
const DIFF_KEYS: [(&str, &str); 2] = [("old_string", "new_string"), ("oldText", "newText")];
const MAX_INLINE_BYTES: usize = 200;
/// Deeper values are shown as JSON.
const MAX_DEPTH: usize = 4;

/// The entries of a JSON object. Unlike a map of parsed values, it keeps duplicate keys and the digits of numbers.
pub struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct FieldsVisitor;

        impl<'de> Visitor<'de> for FieldsVisitor {
            type Value = Fields<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Fields)
            }
        }

        deserializer.deserialize_map(FieldsVisitor)
    }
}

impl<'a> Fields<'a> {
    pub fn parse(json: &'a str) -> Option<Self> {
        serde_json::from_str(json).ok()
    }

    /// Returns the index and the value of the first entry with `key`, if that value is a string.
    pub fn find_string(&self, key: &str) -> Option<(usize, String)> {
        let index = self.0.iter().position(|(candidate, _)| candidate == key)?;
        Some((index, serde_json::from_str(self.0[index].1.get()).ok()?))
    }
}

/// Returns the paragraphs that show `description` and `input`. An `input` that is not a JSON object is one code block.
pub fn format_preview(description: &str, input: &str) -> Vec<RichText> {
    let (fields, mut paragraphs) = (Fields::parse(input), Vec::new());
    let input_description = fields.as_ref().and_then(|fields| fields.find_string("description"));
    if !description.trim().is_empty() && input_description.is_none_or(|(_, text)| text != description) {
        paragraphs.push(format_field("description", description));
    }
    match fields {
        Some(fields) => write_fields(&mut paragraphs, "", &fields, 0),
        None if input.trim().is_empty() => {}
        None => paragraphs.push(format_block("", input)),
    }
    paragraphs
}

fn write_fields(output: &mut Vec<RichText>, prefix: &str, fields: &Fields<'_>, depth: usize) {
    let edit = DIFF_KEYS.iter().find_map(|(old, new)| fields.find_string(old).zip(fields.find_string(new)));
    for (index, (key, value)) in fields.0.iter().enumerate() {
        match &edit {
            Some(((old_index, old), (_, new))) if index == *old_index => {
                output.push(format_block("diff", &format_diff(old, new)));
            }
            Some((_, (new_index, _))) if index == *new_index => {}
            _ => write_value(output, &format!("{prefix}{key}"), value, depth),
        }
    }
}

fn write_value(output: &mut Vec<RichText>, path: &str, value: &RawValue, depth: usize) {
    let json = value.get();
    // A long path would be repeated for each nested value.
    let may_nest = depth < MAX_DEPTH && path.len() <= MAX_INLINE_BYTES;
    if let Ok(text) = serde_json::from_str::<String>(json) {
        output.push(match path {
            _ if text.trim().is_empty() => format_field(path, json),
            "command" => format_block("sh", &text),
            _ => format_field(path, &text),
        });
    } else if may_nest && let Some(fields) = Fields::parse(json).filter(|fields| !fields.0.is_empty()) {
        write_fields(output, &format!("{path}."), &fields, depth + 1);
    } else if may_nest
        && let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json)
        && items.iter().any(|item| item.get().starts_with('{'))
    {
        for (index, item) in items.into_iter().enumerate() {
            write_value(output, &format!("{path}[{index}]"), item, depth + 1);
        }
    } else {
        output.push(format_field(path, json));
    }
}

pub fn format_field(key: &str, value: &str) -> RichText {
    let label = RichText::literal(format!("{}:", escape_line(key)));
    if key != "content" && value.len() <= MAX_INLINE_BYTES && value.trim() == value && !value.contains(['\n', '`']) {
        label.join(" ", RichText::styled(escape_line(value), Style::Code))
    } else {
        label.join("\n", format_block("", value))
    }
}

fn format_block(language: &str, text: &str) -> RichText {
    RichText::styled(escape_characters(text, &['\n', '\t']), Style::Block(language.into()))
}

/// Shows the common first and last lines as context, and all lines between them as replaced.
fn format_diff(old: &str, new: &str) -> String {
    let [old, new] = [old, new].map(|text| if text.is_empty() { Vec::new() } else { text.split('\n').collect() });
    let prefix_count = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
    let ((prefix, old), new) = (old.split_at(prefix_count), &new[prefix_count..]);
    let suffix_count = old.iter().rev().zip(new.iter().rev()).take_while(|(old, new)| old == new).count();
    let ((removed, suffix), added) = (old.split_at(old.len() - suffix_count), &new[..new.len() - suffix_count]);
    let groups = [(' ', prefix), ('-', removed), ('+', added), (' ', suffix)];
    let lines = groups.into_iter().flat_map(|(marker, lines)| lines.iter().map(move |line| format!("{marker}{line}")));
    lines.collect::<Vec<_>>().join("\n")
}

/// Escapes line breaks and the characters that could hide or reorder part of `text`.
pub fn escape_line(text: &str) -> String {
    escape_characters(text, &[])
}

fn escape_characters(text: &str, exceptions: &[char]) -> String {
    let mut output = String::with_capacity(text.len());
    for character in text.chars() {
        match is_invisible(character) && !exceptions.contains(&character) {
            true => output.extend(character.escape_unicode()),
            false => output.push(character),
        }
    }
    output
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn render_preview(input: &str) -> Vec<String> {
        format_preview("", input).into_iter().map(|paragraph| paragraph.text).collect()
    }

    #[test]
    fn format_preview_keeps_duplicate_keys_exact_numbers_and_empty_values() {
        let input = r#"{"command":"rm x","command":"ls","n":1e999,"a":{"b\n":[{"c":""},{}]},"argv":["a", "b"]}"#;
        let expected = ["rm x", "ls", "n: 1e999", r#"a.b\u{a}[0].c: """#, r"a.b\u{a}[1]: {}", r#"argv: ["a", "b"]"#];
        assert_eq!(render_preview(input), expected);
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn format_preview_shows_every_string_and_no_hidden_character(
            input in r#"\{("(command|content|old_string|new_string|a\\u202e|)":(VALUE|\[VALUE,1e999\]|\[\{"b":VALUE\}\]|\{"c":VALUE\}),){0,6}"end":0\}?"#,
            padding in r"(\\n|\\u200b|\u{202e}|`| |é){0,3}",
        ) {
            // Each value is unique, so that a diff cannot show two of them as one line of context.
            let fill_value = |(index, part): (usize, &str)| part.replace("VALUE", &format!(r#""word{index}{padding}""#));
            let input: String = input.split_inclusive("VALUE").enumerate().map(fill_value).collect();
            let preview = render_preview(&input).concat();
            prop_assert_eq!(preview.matches("word").count(), input.matches("word").count());
            prop_assert!(!preview.replace('\n', "").contains(is_invisible));
        }

        #[test]
        fn diff_contains_both_versions([old, new] in prop::array::uniform2("(a|b|-|\\+| |\n){0,12}")) {
            let diff = format_diff(&old, &new);
            let restore = |marker: char| {
                let lines = diff.split('\n').filter_map(|line| line.strip_prefix([' ', marker]));
                lines.collect::<Vec<_>>().join("\n")
            };
            prop_assert_eq!((restore('-'), restore('+')), (old, new));
        }
    }
}
