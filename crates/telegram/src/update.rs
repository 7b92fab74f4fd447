//! Translates Telegram updates into core's. They are read as untyped JSON, so that unknown fields cause no error.

use serde::Deserialize;
use serde_json::Value;
use sluice_core::chat::{
    BotIdentity, ButtonClick, ChatAddress, ChatScope, Message, MessageKind, Quote, Update, User, UserKind,
};
use sluice_core::model::time::Timestamp;

use crate::content::{Content, extract_content};
use crate::formatting::format_markdown;
use crate::merge::PartInfo;

/// The user IDs of an anonymous admin, of a user who posts as a channel, and of Telegram itself for a linked channel.
const SHARED_USER_IDS: [i64; 3] = [1_087_968_824, 136_817_688, 777_000];

pub struct RawUpdate {
    pub id: i32,
    /// `Null` if only the ID could be parsed.
    json: Value,
}

impl RawUpdate {
    pub fn parse(json: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Header {
            update_id: i32,
        }
        let id = serde_json::from_str::<Header>(json).ok()?.update_id;
        Some(Self { id, json: serde_json::from_str(json).unwrap_or_default() })
    }

    pub fn get_part_info(&self) -> PartInfo {
        PartInfo::from_message(&self.json["message"])
    }
}

/// Returns the updates, and the callback query ID of each button click. `now` is the time of an update without a date.
pub fn translate_updates(
    raw_updates: &[RawUpdate],
    bot: &BotIdentity,
    now: Timestamp,
) -> (Vec<(Update, PartInfo)>, Vec<String>) {
    let (mut updates, mut query_ids) = (Vec::new(), Vec::new());
    for raw_update in raw_updates {
        let (kind, body) = raw_update
            .json
            .as_object()
            .and_then(|fields| fields.iter().find(|(key, _)| *key != "update_id"))
            .map_or(("", &Value::Null), |(kind, body)| (kind, body));
        let update = match kind {
            "message" | "edited_message" => parse_migration(body)
                .or_else(|| translate_message(body, raw_update.id, kind == "edited_message", bot, now)),
            "message_reaction" => translate_reaction(body, raw_update.id, now),
            "callback_query" => translate_button_click(body)
                .inspect(|_| query_ids.push(body["id"].as_str().unwrap_or_default().to_owned())),
            "channel_post" | "edited_channel_post" => {
                Some(ignore_update(body, "a channel post has no verifiable sender"))
            }
            // Their chat IDs are in another namespace than the bot's own chats, so a reply could reach another user.
            "guest_message" | "business_message" | "edited_business_message" => {
                Some(ignore_update(body, "a message in a chat that the bot is not a member of"))
            }
            "my_chat_member" => Some(ignore_update(body, "the bot was added to a chat, removed or blocked")),
            "" => None,
            _ => Some(ignore_update(body, "an unsupported update type")),
        };
        updates.push((update.unwrap_or_else(|| ignore_update(body, "a malformed update")), raw_update.get_part_info()));
    }
    (updates, query_ids)
}

fn parse_id(value: &Value) -> Option<String> {
    value.as_i64().map(|id| id.to_string())
}

fn ignore_update(body: &Value, reason: &'static str) -> Update {
    let sender_id = parse_id(&body["from"]["id"]).or_else(|| parse_id(&body["user"]["id"]));
    let room_id = parse_id(&body["chat"]["id"]).filter(|chat_id| chat_id.starts_with('-'));
    Update::ignored(sender_id.as_deref(), room_id.as_deref(), reason)
}

/// Both the old group and the new supergroup get a service message, in either order.
fn parse_migration(body: &Value) -> Option<Update> {
    let chat_id = parse_id(&body["chat"]["id"])?;
    let (from, to) = parse_id(&body["migrate_to_chat_id"])
        .map(|to| (chat_id.clone(), to))
        .or_else(|| Some((parse_id(&body["migrate_from_chat_id"])?, chat_id)))?;
    (from.starts_with('-') && to.starts_with('-')).then_some(Update::ChatMigrated { from, to })
}

fn parse_user(user: &Value) -> Option<User> {
    let id = user["id"].as_i64()?;
    let kind = match () {
        () if SHARED_USER_IDS.contains(&id) => UserKind::SharedIdentity,
        () if user["is_bot"] == true => UserKind::Bot,
        () => UserKind::Human,
    };
    Some(User { id: id.to_string(), name: get_name(user), kind })
}

fn get_name(user_or_chat: &Value) -> String {
    ["username", "first_name", "title"].iter().find_map(|key| user_or_chat[key].as_str()).unwrap_or_default().into()
}

/// If `sender_chat` is set, `from` is only a placeholder.
fn parse_author(message: &Value) -> Option<User> {
    let Some(chat) = message.get("sender_chat").filter(|chat| chat.is_object()) else {
        return parse_user(&message["from"]);
    };
    let id = parse_id(&message["from"]["id"]).or_else(|| parse_id(&chat["id"]))?;
    Some(User { id, name: get_name(chat), kind: UserKind::SharedIdentity })
}

fn parse_chat(message: &Value) -> Option<(ChatAddress, ChatScope)> {
    let chat = parse_id(&message["chat"]["id"])?;
    // An ordinary reply in a supergroup also has a `message_thread_id`, and the General topic (1) is not addressable.
    let thread =
        parse_id(&message["message_thread_id"]).filter(|thread| message["is_topic_message"] == true && thread != "1");
    let make_scope = if message["chat"]["type"] == "private" { ChatScope::Direct } else { ChatScope::Room };
    Some((ChatAddress { chat: chat.clone(), thread }, make_scope(chat)))
}

fn parse_date(seconds: &Value) -> Option<Timestamp> {
    seconds.as_i64().filter(|&seconds| seconds > 0).map(Timestamp::from_seconds)
}

fn translate_message(body: &Value, update_id: i32, is_edit: bool, bot: &BotIdentity, now: Timestamp) -> Option<Update> {
    let ((address, scope), author) = (parse_chat(body)?, parse_author(body)?);
    let Some(Content { text, attachments, mentions_bot, mentions_others }) = extract_content(body, bot, !is_edit)
    else {
        return Some(ignore_update(body, "a service message"));
    };
    if is_edit && body["location"].is_object() && !body["venue"].is_object() {
        return Some(ignore_update(body, "a live location update; only the initial location is delivered"));
    }
    let sent_at = parse_date(body.get("edit_date").filter(|_| is_edit).unwrap_or(&body["date"])).unwrap_or(now);
    let message = Message::new(parse_id(&body["message_id"])?, address, scope, author, sent_at, text);
    Some(Update::from(Message {
        // All ephemeral messages have the ID 0, and a message can be edited repeatedly.
        key: format!("{}@{update_id}", message.key),
        kind: if is_edit { MessageKind::Edit } else { MessageKind::New },
        mentions_bot,
        mentions_others,
        attachments,
        forwarded: describe_forward_origin(body),
        quote: parse_quote(body, bot),
        ..message
    }))
}

fn describe_forward_origin(body: &Value) -> Option<String> {
    let Some(origin) = body.get("forward_origin").filter(|origin| origin.is_object()) else {
        return body.get("via_bot").filter(|bot| bot.is_object()).map(|bot| format!("via @{}", get_name(bot)));
    };
    let name = ["sender_user", "sender_chat", "chat"].iter().find_map(|key| origin.get(key)).map(get_name);
    let name = name.or_else(|| origin["sender_user_name"].as_str().map(str::to_owned));
    Some(name.map(|name| format!("from {name}")).unwrap_or_default())
}

fn parse_quote(body: &Value, bot: &BotIdentity) -> Option<Quote> {
    let selected_text =
        body["quote"]["text"].as_str().map(|text| format_markdown(text, &body["quote"]["entities"], bot).0);
    if let Some(external_reply) = body.get("external_reply").filter(|reply| reply.is_object()) {
        return Some(Quote {
            author: parse_user(&external_reply["origin"]["sender_user"]),
            text: selected_text.unwrap_or_else(|| "(in another chat)".into()),
            ..Quote::default()
        });
    }
    if body["reply_to_story"].is_object() {
        return Some(Quote::default());
    }
    // Every message in a topic is a reply to the service message that created the topic.
    let quoted = body
        .get("reply_to_message")
        .filter(|quoted| quoted.is_object() && quoted.get("forum_topic_created").is_none())?;
    let Content { text, attachments, .. } = extract_content(quoted, bot, false).unwrap_or_default();
    // The author of a forwarded message did not write its text, so the quote is labelled.
    let text = match (selected_text.unwrap_or(text), describe_forward_origin(quoted)) {
        (text, Some(origin)) => format!("[Forwarded {origin}:] {text}"),
        (text, None) => text,
    };
    Some(Quote { id: parse_id(&quoted["message_id"]), author: parse_author(quoted), text, attachments })
}

fn translate_reaction(body: &Value, update_id: i32, now: Timestamp) -> Option<Update> {
    let Some(user) = parse_user(&body["user"]) else { return Some(ignore_update(body, "an anonymous reaction")) };
    let added_emoji: Vec<&str> = body["new_reaction"]
        .as_array()?
        .iter()
        .filter(|reaction| body["old_reaction"].as_array().is_none_or(|previous| !previous.contains(reaction)))
        .map(|reaction| reaction["emoji"].as_str().unwrap_or("a custom emoji"))
        .collect();
    if added_emoji.is_empty() {
        return Some(ignore_update(body, "a reaction was removed"));
    }
    let ((address, scope), sent_at) = (parse_chat(body)?, parse_date(&body["date"]).unwrap_or(now));
    let message = Message::new(parse_id(&body["message_id"])?, address, scope, user, sent_at, added_emoji.join(" "));
    Some(Message { key: format!("{}@{update_id}", message.key), kind: MessageKind::Reaction, ..message }.into())
}

fn translate_button_click(body: &Value) -> Option<Update> {
    let from = parse_user(&body["from"])?;
    // `message` is optional. The default is the user's direct chat, where permission prompts are sent.
    let (address, scope) = parse_chat(&body["message"])
        .unwrap_or_else(|| (ChatAddress::new(&*from.id), ChatScope::Direct(from.id.clone())));
    let (id, data) = (body["id"].as_str().map(str::to_owned), body["data"].as_str().unwrap_or_default().to_owned());
    Some(Update::ButtonClick(ButtonClick { id, from, address, scope, data }))
}
