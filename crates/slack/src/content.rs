//! Converts the blocks and attachments of a received message to the markup of a message's `text`.
//!
//! They are read as untyped JSON and mostly by field name, so that an unknown block still yields its text.

use serde_json::Value;

use crate::emoji::format_emoji;
use crate::markup::escape_text;

/// What Slack writes in `text` or `fallback` if the sender provided only blocks.
const PLACEHOLDER_TEXTS: [&str; 2] = ["[no preview available]", "This content can't be displayed."];
/// The fields that hold the content of a block or an element, in display order.
const CONTENT_FIELDS: &str = "title rich_text_title subtitle label caption status text body description alt_text \
    connected_identity connected_context fields elements child_blocks tasks details output sources rows items block \
    hero_image accessory element placeholder initial_value initial_date initial_time option_groups options actions \
    positive_button negative_button hint subtext author_name title_url video_url image_url url";
const INLINE_STYLES: [(&str, &str); 4] = [("code", "`"), ("strike", "~~"), ("italic", "*"), ("bold", "**")];

/// Yields nothing if `value` is not an array.
fn iterate_array(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn get_text<'a>(node: &'a Value, key: &str) -> &'a str {
    node[key].as_str().unwrap_or_default()
}

pub fn join_lines(lines: impl IntoIterator<Item = String>) -> String {
    join_nonempty(lines, "\n")
}

fn join_nonempty(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    parts.into_iter().filter(|part| !part.trim().is_empty()).collect::<Vec<_>>().join(separator)
}

/// Slack derives a human's `text` from the `rich_text` block. A bot's `text` is a notification, which may say more.
pub fn render_body(text: &str, blocks: &Value, is_from_bot: bool) -> String {
    let is_rich_text = |block: &Value| block["type"] == "rich_text";
    let uses_text = !text.is_empty()
        && !PLACEHOLDER_TEXTS.contains(&text)
        && !(is_from_bot && iterate_array(blocks).any(is_rich_text));
    let markup = join_lines(iterate_array(blocks).filter(|block| !(uses_text && is_rich_text(block))).map(render_node));
    if uses_text && !markup.contains(text) { join_lines([text.to_owned(), markup]) } else { markup }
}

/// Renders a part of a bot's message, a pasted table or a forwarded message.
pub fn render_attachment(attachment: &Value) -> String {
    let get_field = |key| get_text(attachment, key).to_owned();
    let format_link =
        |label_key, url_key| format_label(&get_field(label_key), &escape_text(get_text(attachment, url_key)));
    // The author and footer of a forwarded message are Slack's attribution.
    let is_forward = attachment["is_share"] == true;
    let blocks = attachment.pointer("/message_blocks/0/message/blocks").unwrap_or(&attachment["blocks"]);
    let fields = iterate_array(&attachment["fields"])
        .map(|field| join_nonempty(["title", "value"].map(|key| get_text(field, key).to_owned()), ": "));
    let markup = join_lines([
        get_field("pretext"),
        if is_forward { String::new() } else { format_link("author_name", "author_link") },
        format_link("title", "title_link"),
        render_body(get_text(attachment, "text"), blocks, false),
        join_lines(fields),
        join_lines(
            ["image_url", "thumb_url"]
                .iter()
                .filter_map(|key| attachment[key].as_str())
                .map(|url| format!("[Image: {}]", escape_text(url))),
        ),
        render_node(&attachment["actions"]),
        if is_forward { String::new() } else { get_field("footer") },
    ]);
    if markup.is_empty() { render_body(get_text(attachment, "fallback"), &Value::Null, false) } else { markup }
}

fn format_label(label: &str, url: &str) -> String {
    if label.is_empty() || url.is_empty() || label == url {
        if label.is_empty() { url } else { label }.to_owned()
    } else {
        format!("{label} ({url})")
    }
}

fn render_node(node: &Value) -> String {
    let render_elements = || iterate_array(&node["elements"]).map(render_inline_element).collect::<String>();
    let render_fields =
        |separator| join_nonempty(CONTENT_FIELDS.split(' ').map(|key| render_node(&node[key])), separator);
    let markup = match (node, get_text(node, "type")) {
        (Value::String(text), _) => return escape_text(text),
        (Value::Array(nodes), _) => return join_lines(nodes.iter().map(render_node)),
        (Value::Object(_), "mrkdwn") => return get_text(node, "text").to_owned(),
        (Value::Object(_), "plain_text" | "raw_text" | "markdown") => return render_node(&node["text"]),
        (_, "raw_number") => node["text"].as_str().map_or_else(|| escape_text(&node["value"].to_string()), escape_text),
        (_, "rich_text") => return render_node(&node["elements"]),
        (_, "rich_text_section") => return render_elements().trim_end_matches('\n').to_owned(),
        (_, "rich_text_quote") => format!("&gt; {}", render_elements().replace('\n', "\n&gt; ")),
        (_, "rich_text_preformatted") => format!("```\n{}\n```", render_elements()),
        (_, "rich_text_list") => render_list(node),
        (_, "table" | "data_table") => join_lines([render_node(&node["caption"]), render_table(&node["rows"])]),
        (_, "data_visualization") => {
            format!("[Chart: {} {}]", render_node(&node["title"]), escape_text(&node["chart"].to_string()))
        }
        (_, "divider") => "---".into(),
        (_, "image") => {
            format!("[Image: {}]", join_nonempty([render_fields(" "), render_node(&node["slack_file"]["url"])], " "))
        }
        (_, "video") => format!("[Video: {}]", render_fields(" ")),
        (_, "button" | "workflow_button") => format!("[Button: {}]", render_fields(" ")),
        (_, "auth_provider") => join_lines([render_node(&node["name"]), render_fields("\n")]),
        (Value::Object(_), _) => render_fields("\n"),
        _ => return String::new(),
    };
    if markup.is_empty() { join_lines([describe_unreadable(node), render_node(&node["fallback"])]) } else { markup }
}

fn describe_unreadable(node: &Value) -> String {
    node["type"]
        .as_str()
        .map(|kind| format!("[Content of a kind that Sluice can't read: {}]", escape_text(kind)))
        .unwrap_or_default()
}

fn render_list(list: &Value) -> String {
    let indent = "  ".repeat(list["indent"].as_u64().unwrap_or(0).min(8) as usize);
    let render_item = |(index, item): (u64, &Value)| {
        let number = list["offset"].as_u64().unwrap_or(0).saturating_add(index);
        let marker = if list["style"] == "ordered" { format!("{number}.") } else { "-".into() };
        format!("{indent}{marker} {}", render_node(item))
    };
    join_lines((1..).zip(iterate_array(&list["elements"])).map(render_item))
}

/// Renders a Markdown table whose header is the first row. An empty cell is `null`.
fn render_table(rows: &Value) -> String {
    let render_cell = |cell| format!(" {} |", escape_cell(&render_node(cell)));
    let mut lines: Vec<String> = iterate_array(rows)
        .map(|row| format!("|{}", iterate_array(row).map(render_cell).collect::<String>()))
        .collect();
    if lines.len() > 1 {
        lines.insert(1, format!("|{}", " --- |".repeat(iterate_array(&rows[0]).count())));
    }
    lines.join("\n")
}

/// A `|` inside a `<URL|label>` tag is Slack's syntax. Any other would end the cell.
fn escape_cell(markup: &str) -> String {
    let escape_segment = |segment: &str| {
        let (text, tag) = segment.split_at(segment.find('<').unwrap_or(segment.len()));
        text.replace('|', "\\|") + tag
    };
    markup.replace('\n', " ").split_inclusive('>').map(escape_segment).collect()
}

fn render_inline_element(element: &Value) -> String {
    let get_field = |key| escape_text(get_text(element, key));
    let markup = match get_text(element, "type") {
        "text" => get_field("text"),
        "user" | "canvas_user_mention" => format!("<@{}>", get_field("user_id")),
        "channel" => format!("<#{}>", get_field("channel_id")),
        "usergroup" => format!("<!subteam^{}>", get_field("usergroup_id")),
        "broadcast" => format!("<!{}>", get_field("range")),
        "emoji" => format_emoji(&get_field("name")),
        _ => {
            let label =
                ["text", "label", "fallback", "value"].map(get_field).into_iter().find(|label| !label.is_empty());
            let markup = format_label(&label.unwrap_or_default(), &get_field("url"));
            if markup.is_empty() { describe_unreadable(element) } else { markup }
        }
    };
    // A delimiter must touch the text that it styles.
    let content = markup.trim();
    let styles = INLINE_STYLES.iter().filter(|(name, _)| !content.is_empty() && element["style"][name] == true);
    markup.replacen(
        content,
        &styles.fold(content.to_owned(), |text, (_, delimiter)| format!("{delimiter}{text}{delimiter}")),
        1,
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::arbitrary_json::generate_object;
    use crate::markup::find_mentions;

    const KEYS: &str = "text title elements rows fields url style code indent offset value name chart fallback blocks";
    const WORDS: &str = "section rich_text rich_text_section rich_text_list rich_text_quote rich_text_preformatted table \
        data_visualization raw_number plain_text text link emoji image button new_kind <@U1>";

    #[test]
    fn render_table_escapes_only_pipes_of_cell_text() {
        let rows =
            json!([[{ "type": "raw_text", "text": "a|b" }, { "type": "mrkdwn", "text": "<https://a.example|c>|" }]]);
        assert_eq!(render_table(&rows), r"| a\|b | <https://a.example|c>\| |");
    }

    #[test]
    fn unknown_block_is_named_and_followed_by_its_fallback() {
        let block = json!({ "type": "gauge", "fallback": [{ "type": "markdown", "text": "93%" }] });
        assert_eq!(render_node(&block), "[Content of a kind that Sluice can't read: gauge]\n93%");
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn literal_text_of_blocks_creates_no_mention_and_has_linear_size(block in generate_object(KEYS, WORDS)) {
            let (max_length, blocks) = (10 * block.to_string().len(), json!([block]));
            let markup = render_body("", &blocks, true);
            prop_assert_eq!(find_mentions(&markup).count(), 0);
            prop_assert!(markup.len() <= max_length && render_attachment(&block).len() <= max_length);
        }
    }
}
