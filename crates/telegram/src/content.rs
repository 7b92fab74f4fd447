//! Extracts the text and attachments of one message. A message of an unknown type is described, never dropped.

use serde_json::Value;
use sluice_core::chat::{Attachment, BotIdentity};
use sluice_core::model::text::format_count;
use sluice_types::text::sanitize_line;

use crate::formatting::{format_markdown, get_delimiters, is_quote};

#[derive(Default)]
pub struct Content {
    pub text: String,
    pub attachments: Vec<Attachment>,
    pub mentions_bot: bool,
    pub mentions_others: bool,
}

/// Field name, attachment kind and default media type. Only the first match is used: for old clients, Telegram also
/// sends an animation as a document.
const FILE_FIELDS: [(&str, &str, Option<&str>); 8] = [
    ("animation", "animation", None),
    ("live_photo", "video", None),
    ("document", "document", None),
    ("audio", "audio", None),
    ("video", "video", None),
    ("video_note", "video_note", Some("video/mp4")),
    ("voice", "voice", Some("audio/ogg")),
    ("sticker", "sticker", Some("image/webp")),
];

const METADATA_FIELDS: &str = "message_id message_thread_id direct_messages_topic from sender_chat sender_boost_count \
    sender_business_bot sender_tag date business_connection_id chat forward_origin is_topic_message \
    is_automatic_forward reply_to_message external_reply quote reply_to_story via_bot edit_date has_protected_content \
    is_from_offline is_paid_post media_group_id author_signature paid_star_count link_preview_options effect_id reply_markup \
    caption caption_entities show_caption_above_media has_media_spoiler reply_to_checklist_task_id reply_to_poll_option_id \
    suggested_post_info receiver_user ephemeral_message_id forward_date forward_from forward_from_chat \
    forward_from_message_id forward_sender_name forward_signature";

/// Prefixes of the field names that identify a service message.
const SERVICE_FIELD_PREFIXES: &str = "new_chat_ left_chat_ delete_chat_ chat_owner_ chat_background_ group_chat_created \
    supergroup_chat_created channel_chat_created message_auto_delete_ migrate_ pinned_message forum_topic_ \
    general_forum_topic_ video_chat_ boost_added write_access_allowed connected_website proximity_alert_";

/// Returns `None` for a service message. Unless `is_new`, other users may have added items to `message`.
pub fn extract_content(message: &Value, bot: &BotIdentity, is_new: bool) -> Option<Content> {
    let mut content = Content::default();
    let (text_field, entities_field) =
        if message["text"].is_string() { ("text", "entities") } else { ("caption", "caption_entities") };
    (content.text, content.mentions_bot, content.mentions_others) =
        format_markdown(message[text_field].as_str().unwrap_or_default(), &message[entities_field], bot);
    if content.text.is_empty() {
        content.add_rich_node(&message["rich_message"], bot);
        content.text.truncate(content.text.trim_end().len());
    }
    content.add_files(message);
    if let Some(description) = describe_structured_content(message, is_new, bot) {
        content.text = format!("{description}\n{}", content.text).trim_end().to_owned();
    }
    content.add_poll_media(&message["poll"], bot);
    // A caption without a known file belongs to media of another kind.
    if (content.text.is_empty() || message["caption"].is_string()) && content.attachments.is_empty() {
        let mut unknown_fields: Vec<&str> = message.as_object()?.keys().map(String::as_str).collect();
        unknown_fields.retain(|name| !METADATA_FIELDS.split(' ').any(|field| field == *name));
        if unknown_fields.iter().any(|name| SERVICE_FIELD_PREFIXES.split(' ').any(|prefix| name.starts_with(prefix))) {
            return None;
        }
        // The values are omitted: such a field may contain another user's message.
        let field_names = sanitize_line(&unknown_fields.join(", "), 200);
        content.text = format!("[A message of a kind that Sluice can't read: {field_names}]\n{}", content.text)
            .trim_end()
            .to_owned();
    }
    for button in iterate_array(&message["reply_markup"]["inline_keyboard"]).flat_map(iterate_array) {
        content.text.push('\n');
        content.add_button(button, bot);
    }
    Some(content)
}

impl Content {
    fn add_button(&mut self, button: &Value, bot: &BotIdentity) {
        self.text += "[Button: ";
        self.add_rich_node(button, bot);
        self.text += "]";
    }

    /// Traverses a rich message by field name instead of block type, so that an unknown block still yields its text.
    fn add_rich_node(&mut self, node: &Value, bot: &BotIdentity) {
        match node {
            Value::String(text) => self.text += text,
            Value::Array(nodes) => nodes.iter().for_each(|node| self.add_rich_node(node, bot)),
            Value::Object(_) => {
                self.mentions_bot |= node["username"]
                    .as_str()
                    .is_some_and(|name| name.trim_start_matches('@').eq_ignore_ascii_case(&bot.handle));
                let checkbox =
                    node["has_checkbox"].as_bool().map(|_| if node["is_checked"] == true { "[x]" } else { "[ ]" });
                self.text.extend(node["label"].as_str().into_iter().chain(checkbox).flat_map(|marker| [marker, " "]));
                let start = self.text.len();
                for inline_field in ["text", "expression", "alternative_text"] {
                    self.add_rich_node(&node[inline_field], bot);
                }
                let (open, close) = get_delimiters(node, &self.text[start..]);
                self.text.insert_str(start, &open);
                self.text += &close;
                for button in node.get("button").into_iter().chain(iterate_array(&node["buttons"])) {
                    self.add_button(button, bot);
                }
                self.text.extend(describe_structured_content(node, false, bot));
                self.add_files(node);
                self.attachments.extend(parse_attachment(&node["voice_note"], "voice", Some("audio/ogg")));
                let children = ["blocks", "items"].into_iter().flat_map(|key| iterate_array(&node[key]));
                for child in node.get("summary").into_iter().chain(children) {
                    self.add_rich_block(child, bot);
                }
                for row in iterate_array(&node["cells"]) {
                    for cell in iterate_array(row) {
                        self.text += "| ";
                        self.add_rich_node(&cell["text"], bot);
                        self.text += " ";
                    }
                    self.text += "|\n";
                }
                for footer in [&node["caption"], &node["credit"]].into_iter().filter(|footer| !footer.is_null()) {
                    self.end_line();
                    self.add_rich_node(footer, bot);
                }
                if is_quote(node) {
                    let quoted_text = self.text.split_off(start);
                    self.text.extend(quoted_text.lines().flat_map(|line| ["> ", line, "\n"]));
                }
            }
            _ => {}
        }
    }

    /// Names a block of an unknown type if nothing in it is readable.
    fn add_rich_block(&mut self, block: &Value, bot: &BotIdentity) {
        let previous_size = (self.text.len(), self.attachments.len());
        self.add_rich_node(block, bot);
        if previous_size == (self.text.len(), self.attachments.len())
            && let Some(kind) = block["type"].as_str().filter(|kind| !matches!(*kind, "anchor" | "paragraph"))
        {
            self.text += &format!("[Content of a kind that Sluice can't read: {}]", sanitize_line(kind, 200));
        }
        self.end_line();
    }

    /// Adds the files, links and locations of a poll and of the options that its sender wrote.
    fn add_poll_media(&mut self, poll: &Value, bot: &BotIdentity) {
        let options = iterate_array(&poll["options"]).filter(|option| option["addition_date"].is_null());
        for media in
            [&poll["media"], &poll["explanation_media"]].into_iter().chain(options.map(|option| &option["media"]))
        {
            self.add_files(media);
            let link = media["link"]["url"].as_str().map(|url| format!("[Link: {url}]"));
            for line in link.into_iter().chain(describe_structured_content(media, false, bot)) {
                self.text.extend(["\n", &line]);
            }
        }
    }

    fn end_line(&mut self) {
        // A trailing space follows a list marker, which stays on the line of its item.
        if !self.text.is_empty() && !self.text.ends_with(['\n', ' ']) {
            self.text.push('\n');
        }
    }

    fn add_files(&mut self, node: &Value) {
        let get_area =
            |size: &&Value| size["width"].as_u64().unwrap_or(0).saturating_mul(size["height"].as_u64().unwrap_or(0));
        let largest_photo = iterate_array(&node["photo"]).max_by_key(get_area);
        self.attachments.extend(largest_photo.and_then(|photo| parse_attachment(photo, "photo", Some("image/jpeg"))));
        let file = FILE_FIELDS.iter().find_map(|&(field, kind, mime)| parse_attachment(&node[field], kind, mime));
        self.attachments.extend(file);
    }
}

/// Yields nothing if `value` is not an array.
fn iterate_array(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn parse_attachment(file: &Value, kind: &str, default_mime: Option<&str>) -> Option<Attachment> {
    let sticker_mime = [("is_video", "video/webm"), ("is_animated", "application/x-tgsticker")]
        .into_iter()
        .find_map(|(flag, mime)| (file[flag] == true).then_some(mime));
    Some(Attachment {
        id: file["file_id"].as_str()?.to_owned(),
        kind: kind.to_owned(),
        name: file["file_name"].as_str().map(str::to_owned),
        mime: file["mime_type"].as_str().or(sticker_mime).or(default_mime).map(str::to_owned),
        size: file["file_size"].as_u64(),
        source: None,
    })
}

/// Returns the text in the field `key` of `node` as Markdown.
fn format_text_field(node: &Value, key: &str, bot: &BotIdentity) -> Option<String> {
    Some(format_markdown(node[key].as_str()?, &node[format!("{key}_entities")], bot).0)
}

/// Describes a location, contact, sticker, poll, checklist or dice.
fn describe_structured_content(message: &Value, is_new: bool, bot: &BotIdentity) -> Option<String> {
    let format_coordinates = |location: &Value| format!("{}, {}", location["latitude"], location["longitude"]);
    // A named location also has a `location` field, so the order matters.
    ["venue", "location", "contact", "sticker", "poll", "checklist", "dice"].into_iter().find_map(|field| {
        let value = message.get(field).filter(|value| value.is_object())?;
        let join_fields = |keys: &[&str]| {
            keys.iter().filter_map(|key| format_text_field(value, key, bot)).collect::<Vec<_>>().join(", ")
        };
        Some(match field {
            "location" => format!("[Location: {}]", format_coordinates(value)),
            "contact" => format!("[Contact: {}]", join_fields(&["first_name", "last_name", "phone_number", "vcard"])),
            "sticker" => format!("[Sticker {}]", join_fields(&["emoji"])),
            "poll" => {
                let options = format_items(&value["options"], false, bot);
                format!("[Poll: {}]{options}", join_fields(&["question", "description", "explanation"]))
            }
            "checklist" => {
                // Unlike a poll option, a task does not record whether it was added later.
                let tasks = format_items(&value["tasks"], !is_new && value["others_can_add_tasks"] == true, bot);
                format!("[Checklist: {}]{tasks}", join_fields(&["title"]))
            }
            "dice" => format!("[Dice: {} {}]", join_fields(&["emoji"]), value["value"]),
            _ => format!(
                "[Place: {}, at {}]",
                join_fields(&["title", "address"]),
                format_coordinates(&value["location"])
            ),
        })
    })
}

/// Lists the `items` that the sender wrote, and counts those that another user may have added.
fn format_items(items: &Value, omit_all: bool, bot: &BotIdentity) -> String {
    let (included, omitted): (Vec<_>, Vec<_>) =
        iterate_array(items).partition(|item| !omit_all && item["addition_date"].is_null());
    let lines =
        included.iter().filter_map(|item| format_text_field(item, "text", bot)).map(|text| format!("\n- {text}"));
    let footer = format!("\n[{} left out: others may have written there]", format_count(omitted.len() as u64, "item"));
    lines.chain((!omitted.is_empty()).then_some(footer)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::arbitrary_json::generate_object;

    const KEYS: &str = "text caption entities offset length url rich_message blocks items cells summary label buttons \
        photo document file_id poll options media link checklist tasks venue location reply_markup inline_keyboard";

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn extract_content_is_never_empty_and_has_linear_size(
            message in generate_object(KEYS, "bold code pre blockquote heading text_link divider anchor new_kind"),
        ) {
            let content = extract_content(&message, &crate::make_test_identity(), true).unwrap();
            prop_assert!(!content.text.is_empty() || !content.attachments.is_empty());
            prop_assert!(content.text.len() <= 100 + 10 * message.to_string().len());
        }
    }
}
