//! Renders the parts of a Slack-style or Discord-style body that carry text: blocks, attachments and embeds.
//!
//! Tools imitate these formats loosely, so rendering depends on key names and not on each part's `type`.

use serde_json::Value;

use crate::payload::fields::Fields;

/// The top-level keys that are rendered.
pub const RICH_KEYS: [&str; 4] = ["blocks", "attachments", "embeds", "components"];
/// The keys that contain text or further parts, in display order.
const CONTENT_KEYS: [&str; 31] = [
    "pretext",
    "author",
    "author_name",
    "title",
    "title_link",
    "label",
    "text",
    "content",
    "description",
    "value",
    "details",
    "output",
    "url",
    "fields",
    "elements",
    "blocks",
    "components",
    "items",
    "media",
    "actions",
    "accessory",
    "alt_text",
    "image",
    "image_url",
    "thumbnail",
    "thumb_url",
    "video_url",
    "file",
    "footer",
    "timestamp",
    "rows",
];

/// Appends a line for each text in `parts` that `text` does not already equal.
pub fn append_rich_text(text: &mut String, parts: &Value) {
    let mut lines = Vec::new();
    render_part(parts, &mut lines);
    let existing_text = text.trim();
    lines.retain(|line| line != existing_text);
    for line in lines {
        text.extend([if text.is_empty() { "" } else { "\n" }, &line]);
    }
}

fn render_part(part: &Value, lines: &mut Vec<String>) {
    match part {
        Value::Array(items) => items.iter().for_each(|item| render_part(item, lines)),
        Value::Object(_) => render_object(part, lines),
        scalar => lines.extend(scalar.text("").map(Into::into)),
    }
}

fn render_object(part: &Value, lines: &mut Vec<String>) {
    let line_count = lines.len();
    if let Some((name, value)) = part.text("title|name").zip(part.text("value")) {
        lines.push(format!("{name}: {value}"));
    } else if part.is_one_of("type", &["rich_text_section", "rich_text_preformatted", "rich_text_quote"]) {
        lines.push(part.items("elements").iter().map(render_inline_element).collect());
    } else if part.at("type") == "table" {
        let render_row = |row: &Value| row.items("").iter().map(render_cell).collect::<Vec<_>>().join(" | ");
        lines.extend(part.items("rows").iter().map(render_row));
    } else {
        lines.extend(part.text("name").map(Into::into));
        CONTENT_KEYS.iter().for_each(|key| render_part(&part[key], lines));
    }
    if lines.len() == line_count {
        render_part(part.at("fallback"), lines);
    }
}

fn render_cell(cell: &Value) -> String {
    let mut lines = Vec::new();
    render_part(cell, &mut lines);
    lines.join(" ")
}

/// The spaces around an element's text are significant.
fn render_inline_element(element: &Value) -> String {
    match (element.at("text").as_str(), element.text("url")) {
        (Some(text), Some(url)) => format!("{text} ({url})"),
        (Some(text), None) => text.to_owned(),
        (None, _) => {
            element.text("url|name|user_id|channel_id|usergroup_id|range|fallback|value").unwrap_or_default().into()
        }
    }
}
