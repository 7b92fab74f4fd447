//! Escaping of untrusted text that goes into a `<channel>` tag or an agent's prompt. Each function is idempotent.

use std::borrow::Cow;

use crate::text::{is_control_or_bidi, is_invisible};

/// Escapes `value` so that it cannot end its double-quoted attribute or its line.
pub fn escape_attribute(value: &str) -> Cow<'_, str> {
    if !value.contains(|character| matches!(character, '"' | '<' | '>') || is_control_or_bidi(character)) {
        return value.into();
    }
    let escaped = value.replace('"', "&quot;").replace('<', "&lt;").replace('>', "&gt;");
    escaped.replace(is_control_or_bidi, " ").into()
}

/// Escapes each `<` that a model could read as the start of a `<channel>` or `</channel>` tag. Any other `<` is
/// unchanged, because messages contain source code.
pub fn escape_channel_tags(text: &str) -> Cow<'_, str> {
    replace_ascii_where(text, b'<', "&lt;", |index| {
        let visible = text[index + 1..].chars().filter(|&character| !is_invisible(character));
        let name = visible.skip_while(|&character| character == '/' || character.is_whitespace());
        name.take("channel".len()).map(|character| character.to_ascii_lowercase()).eq("channel".chars())
    })
}

/// Escapes each `@` that could start a mention. Claude Code expands `@PATH`, `@"PATH"`, `@SERVER:URI` and
/// `@agent-NAME` anywhere in a prompt, without a permission check.
///
/// An `@` directly after an ASCII letter or digit starts no mention, so `user@example.com` is unchanged.
pub fn escape_mentions(text: &str) -> Cow<'_, str> {
    replace_ascii_where(text, b'@', "&#64;", |index| {
        !text[..index].ends_with(|character: char| character.is_ascii_alphanumeric())
    })
}

/// Replaces the ASCII character `needle` at each byte index that satisfies `predicate`.
fn replace_ascii_where<'a>(
    text: &'a str,
    needle: u8,
    replacement: &str,
    predicate: impl Fn(usize) -> bool,
) -> Cow<'a, str> {
    let (mut output, mut copied_length) = (String::new(), 0);
    for index in memchr::memchr_iter(needle, text.as_bytes()).filter(|&index| predicate(index)) {
        output.extend([&text[copied_length..index], replacement]);
        copied_length = index + 1;
    }
    if copied_length == 0 { text.into() } else { (output + &text[copied_length..]).into() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escape_channel_tags_keeps_other_angle_brackets() {
        let escaped = escape_channel_tags("Vec<u8> </CHANNEL> < channel x> a<b");
        assert_eq!(escaped, "Vec<u8> &lt;/CHANNEL> &lt; channel x> a<b");
    }

    #[test]
    fn escape_channel_tags_ignores_every_invisible_character_at_every_index() {
        for character in (char::MIN..=char::MAX).filter(|&character| is_invisible(character)) {
            for index in 1.."</channel>".len() {
                let mut tag = String::from("</channel>");
                tag.insert(index, character);
                assert_eq!(escape_channel_tags(&tag), tag.replace('<', "&lt;"));
            }
        }
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn escape_mentions_is_reversible_and_leaves_at_signs_only_inside_words(text in "[@a1 \n\"。é]{0,12}") {
            let escaped = escape_mentions(&text);
            prop_assert_eq!(escaped.replace("&#64;", "@"), &*text);
            prop_assert!(!escaped.replace("a@", "").replace("1@", "").contains('@'));
            prop_assert_eq!(escaped.matches("a@").count(), text.matches("a@").count());
        }

        #[test]
        fn escaping_is_idempotent_and_leaves_no_tag_or_attribute_end(text in "(<|>|/| |\n|\"|chan|NEL|\u{200b}|\u{202e}|é){0,12}") {
            let (content, attribute) = (escape_channel_tags(&text), escape_attribute(&text));
            prop_assert_eq!(content.replace("&lt;", "<"), &*text);
            prop_assert_eq!((&escape_channel_tags(&content), &escape_attribute(&attribute)), (&content, &attribute));
            let visible = content.replace(is_invisible, "").replace("</", "<").to_lowercase();
            prop_assert!(!visible.contains("<channel") && !attribute.contains(['"', '<', '>', '\n']));
        }
    }
}
