//! Converts a message's text and entities to Markdown. The text itself is not escaped, because a model reads it.

use std::cmp::Reverse;
use std::ops::Range;

use serde_json::Value;
use sluice_core::chat::BotIdentity;
use sluice_core::model::typed_verdict::TypedVerdict;

/// The fields that hold what a label links to.
const TARGET_FIELDS: [&str; 5] = ["url", "email_address", "phone_number", "bank_card_number", "address"];

struct Entity<'a> {
    /// Byte offsets.
    range: Range<usize>,
    json: &'a Value,
}

/// Whether `text` is a short command or a verdict, which core must receive exactly as it was typed.
pub fn is_control_text(text: &str, bot: &BotIdentity) -> bool {
    strip_mention(text, bot).split_whitespace().nth(2).is_none() && starts_with_control_text(text, bot)
}

/// Like [`is_control_text`], with any arguments or reason.
pub fn starts_with_control_text(text: &str, bot: &BotIdentity) -> bool {
    let text = strip_mention(text, bot);
    let name = text.strip_prefix(['/', '!']).and_then(|text| text.split_whitespace().next());
    let is_command = name.is_some_and(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || "_@".contains(c)));
    is_command || TypedVerdict::parse(text).is_some_and(|verdict| verdict.request_id.is_some())
}

fn strip_mention<'a>(text: &'a str, bot: &BotIdentity) -> &'a str {
    text.strip_prefix('@').and_then(|text| text.strip_prefix(&*bot.handle)).unwrap_or(text).trim()
}

/// Returns the Markdown before and after `text` for an entity or a rich message node, whose type names mostly agree.
pub fn get_delimiters(node: &Value, text: &str) -> (String, String) {
    let make_fence =
        |min_length: usize| "`".repeat(text.split(|c| c != '`').map(|run| run.len() + 1).fold(min_length, usize::max));
    let (open, close) = match node["type"].as_str().unwrap_or_default() {
        "bold" => ("**", "**"),
        "italic" => ("*", "*"),
        "strikethrough" => ("~~", "~~"),
        "spoiler" => ("||", "||"),
        "underline" => ("<u>", "</u>"),
        "subscript" => ("<sub>", "</sub>"),
        "superscript" => ("<sup>", "</sup>"),
        "heading" => ("# ", ""),
        "code" if text.contains('`') => return (make_fence(1) + " ", format!(" {}", make_fence(1))),
        "code" => ("`", "`"),
        "pre" => {
            let (fence, language) = (make_fence(3), node["language"].as_str().unwrap_or_default());
            return (format!("{fence}{language}\n"), format!("\n{fence}"));
        }
        "divider" => ("---", ""),
        _ => match TARGET_FIELDS.iter().find_map(|field| node[field].as_str()).filter(|target| *target != text) {
            Some(target) => return (String::new(), format!(" ({target})")),
            None => ("", ""),
        },
    };
    (open.into(), close.into())
}

pub fn is_quote(node: &Value) -> bool {
    node["type"].as_str().is_some_and(|kind| kind.ends_with("quote"))
}

/// Entity offsets count UTF-16 code units. An entity that is out of range or splits a character is skipped.
fn parse_entities<'a>(text: &str, entities: &'a Value) -> Vec<Entity<'a>> {
    let byte_offsets: Vec<Option<usize>> = text
        .char_indices()
        .flat_map(|(offset, c)| [Some(offset), None].into_iter().take(c.len_utf16()))
        .chain([Some(text.len())])
        .collect();
    let parse_entity = |json: &'a Value| {
        let get_byte_offset = |unit_offset: u64| *byte_offsets.get(usize::try_from(unit_offset).ok()?)?;
        let (offset, length) = (json["offset"].as_u64()?, json["length"].as_u64()?);
        Some(Entity { range: get_byte_offset(offset)?..get_byte_offset(offset.checked_add(length)?)?, json })
    };
    entities.as_array().into_iter().flatten().filter_map(parse_entity).collect()
}

/// Returns the Markdown, and whether it mentions the bot and whether it mentions another user.
pub fn format_markdown(text: &str, entities: &Value, bot: &BotIdentity) -> (String, bool, bool) {
    let (mut entities, is_control) = (parse_entities(text, entities), is_control_text(text, bot));
    let (mut mentions_bot, mut mentions_others) = (false, false);
    for Entity { range, json } in entities.iter_mut().filter(|entity| entity.json["type"] != "pre") {
        // A delimiter must touch the text that it styles.
        let content = &text[range.clone()];
        range.start += content.len() - content.trim_start().len();
        range.end = range.start + content.trim().len();
        let is_bot = match json["type"].as_str() {
            Some("text_mention") => json["user"]["id"].as_i64().map(|id| bot.id.parse() == Ok(id)),
            Some("mention" | "bot_command") => {
                content.split_once('@').map(|(_, name)| name.eq_ignore_ascii_case(&bot.handle))
            }
            _ => None,
        };
        mentions_bot |= is_bot == Some(true);
        mentions_others |= is_bot == Some(false);
    }
    // A code or an ID that is copied from the bot's message keeps its code style.
    entities.retain(|entity| !(entity.range.is_empty() || (is_control && entity.json["type"] == "code")));
    entities.sort_by_key(|Entity { range, json }| {
        (range.start, Reverse(range.end), !is_quote(json), json["type"] == "code")
    });

    // Each edit replaces a range. At one offset, inner entities close first, and then outer entities open first.
    let mut edits: Vec<(Range<usize>, isize, String)> = Vec::new();
    for (order, Entity { range, json }) in (1..).zip(&entities) {
        let content = &text[range.clone()];
        let (mut open, mut close) = get_delimiters(json, content);
        if is_quote(json) {
            open.push_str("> ");
            let line_starts = content.match_indices('\n').map(|(index, _)| range.start + index + 1);
            edits.extend(line_starts.map(|offset| (offset..offset, order, "> ".into())));
        }
        if is_quote(json) || json["type"] == "pre" {
            open.insert_str(0, if range.start == 0 || text[..range.start].ends_with('\n') { "" } else { "\n" });
            close.push_str(if range.end == text.len() || text[range.end..].starts_with('\n') { "" } else { "\n" });
        }
        // In a group, clients send `/status@bot_handle`.
        if json["type"] == "bot_command"
            && let Some((command, name)) = content.split_once('@')
            && name.eq_ignore_ascii_case(&bot.handle)
        {
            edits.push((range.start + command.len()..range.end, isize::MAX, String::new()));
        }
        edits.extend([(range.start..range.start, order, open), (range.end..range.end, -order, close)]);
    }
    edits.sort_by_key(|(range, order, _)| (range.start, *order));
    let (mut markdown, mut copied_length) = (String::new(), 0);
    for (range, _, replacement) in edits {
        markdown.extend([text.get(copied_length..range.start).unwrap_or_default(), &replacement]);
        copied_length = copied_length.max(range.end);
    }
    (markdown + &text[copied_length..], mentions_bot, mentions_others)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn format_markdown_preserves_text_for_any_entity_range(
            text in "(/go@bot|x|é|🙂| |\n|`){1,12}",
            entities in prop::collection::vec(("text_link|bot_command|mention|bold|code|pre|blockquote|new_kind", 0..30u64, prop_oneof![0..12u64, Just(u64::MAX)]), 0..6),
        ) {
            let make_entity = |(kind, offset, length): &(String, u64, u64)| json!({ "type": kind, "offset": offset, "length": length, "url": (kind == "text_link").then_some("u") });
            let bot = crate::make_test_identity();
            let (markdown, ..) = format_markdown(&text, &entities.iter().map(make_entity).collect(), &bot);
            prop_assert_eq!(markdown.matches(['x', 'é', '🙂']).collect::<String>(), text.matches(['x', 'é', '🙂']).collect::<String>());
        }
    }
}
