//! Validates and renders Block Kit blocks.

use std::collections::HashSet;

use serde_json::Value;

use crate::BotMessage;

const INVALID: &str = "invalid_blocks";
/// The observed limit. Slack does not document one.
const MAX_SIZE: usize = 13_200;

fn require_array(value: &Value, max_length: usize) -> Result<&Vec<Value>, &'static str> {
    value.as_array().filter(|list| (1..=max_length).contains(&list.len())).ok_or(INVALID)
}

fn require_text(value: &Value, max_length: usize) -> Result<&str, &'static str> {
    value.as_str().filter(|text| (1..=max_length).contains(&text.chars().count())).ok_or(INVALID)
}

pub(super) fn render_blocks(blocks: &Value, record_violation: impl Fn(&str)) -> Result<BotMessage, &'static str> {
    let (mut rendered, mut lines) = (BotMessage::default(), Vec::new());
    for block in require_array(blocks, 50)? {
        match block["type"].as_str() {
            Some("rich_text") if block.to_string().chars().count() > MAX_SIZE => return Err("msg_blocks_too_long"),
            Some("rich_text") => {
                for paragraph in require_array(&block["elements"], usize::MAX)? {
                    lines.push(render_paragraph(paragraph, &mut rendered, &record_violation)?);
                }
            }
            Some("actions") => {
                let mut ids = HashSet::new();
                for button in require_array(&block["elements"], 25)? {
                    let is_unique = ids.insert(require_text(&button["action_id"], 255)?);
                    if !is_unique || button["type"] != "button" || button["text"]["type"] != "plain_text" {
                        return Err(INVALID);
                    }
                    rendered.buttons.push((
                        require_text(&button["text"]["text"], 75)?.into(),
                        require_text(&button["value"], 2000)?.into(),
                    ));
                }
            }
            _ => return Err(INVALID),
        }
    }
    Ok(BotMessage { text: lines.join("\n"), ..rendered })
}

fn render_paragraph(
    paragraph: &Value,
    rendered: &mut BotMessage,
    record_violation: &impl Fn(&str),
) -> Result<String, &'static str> {
    let mut line = String::new();
    for element in require_array(&paragraph["elements"], usize::MAX)? {
        let element_text = match element["type"].as_str() {
            Some("text") => require_text(&element["text"], usize::MAX)?,
            Some("link") => require_text(element.get("text").unwrap_or(&element["url"]), usize::MAX)?,
            Some("user" | "usergroup" | "broadcast") => {
                record_violation(&format!("{element} is a mention that notifies users"));
                "@"
            }
            _ => return Err(INVALID),
        };
        let has_style = |style: &&str| element["style"][*style] == true || element["type"] == *style;
        rendered.styles.extend(
            ["bold", "italic", "strike", "code", "link"]
                .into_iter()
                .filter(has_style)
                .map(|style| (style, element_text.to_owned())),
        );
        line += element_text;
    }
    match paragraph["type"].as_str() {
        Some("rich_text_section") => {}
        Some("rich_text_preformatted") => rendered.styles.push(("block", line.clone())),
        Some("rich_text_quote") => rendered.styles.push(("quote", line.clone())),
        _ => return Err(INVALID),
    }
    Ok(line)
}
