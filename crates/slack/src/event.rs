//! Parses the payload of a Socket Mode envelope and translates it into core's update.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sluice_core::chat::{ButtonClick, ChatAddress, Message, MessageKind, Update, UserKind};
use sluice_core::model::time::Timestamp;
use sluice_types::json::format_redacted_error;

use crate::emoji;
use crate::id::{Names, Ts, is_room_id, is_user_id};
use crate::markup::to_plain_text;
use crate::message::{SlackMessage, get_chat_scope, make_user, mark_as_edit};

pub enum Event {
    Message {
        channel_id: String,
        message: SlackMessage,
        edited_at: Option<Ts>,
    },
    Reaction(Reaction),
    BlockActions(BlockActions),
    Command(SlashCommand),
    /// Logged with the reason why it is not a message.
    Ignored(Update),
    /// Not logged.
    Skipped,
}

#[derive(Deserialize)]
pub struct Reaction {
    user: String,
    reaction: String,
    item: ReactionItem,
    item_user: Option<String>,
    event_ts: Ts,
}

#[derive(Deserialize)]
struct ReactionItem {
    channel: String,
    ts: Ts,
}

#[derive(Deserialize)]
pub struct BlockActions {
    user: User,
    container: Container,
    message: Option<SlackMessage>,
    actions: Vec<Button>,
    trigger_id: Option<String>,
}

#[derive(Deserialize)]
pub struct SlashCommand {
    pub user_id: String,
    pub channel_id: String,
    /// The name of Sluice's command, and its arguments.
    #[serde(default)]
    text: String,
    trigger_id: String,
}

#[derive(Deserialize)]
struct User {
    id: String,
}

#[derive(Deserialize)]
struct Container {
    channel_id: String,
    thread_ts: Option<Ts>,
}

#[derive(Deserialize)]
struct Button {
    #[serde(default)]
    value: String,
}

/// The error omits the invalid value, which may be an unauthorized sender's text.
fn parse_value<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    T::deserialize(value).map_err(|error| format!("a malformed envelope: {}", format_redacted_error(&error)))
}

impl Event {
    pub fn parse(envelope: &Value, bot_id: &str) -> Self {
        let (payload, event) = (&envelope["payload"], &envelope["payload"]["event"]);
        let sender_fields = [
            &event["user"],
            &event["message"]["user"],
            &event["previous_message"]["user"],
            &payload["user"]["id"],
            &payload["user_id"],
        ];
        let sender_id = sender_fields.into_iter().filter_map(Value::as_str).find(|id| is_user_id(id));
        if sender_id == Some(bot_id) {
            return Self::Skipped;
        }
        let kind = event["type"].as_str().or(payload["type"].as_str()).or(envelope["type"].as_str());
        let result = match kind.unwrap_or_default() {
            "message" if event["subtype"] == "message_changed" => Self::parse_edit(event),
            // An edit that contains a mention also arrives as an `app_mention`, as if it were a new message.
            "app_mention" if event["edited"].is_object() => Ok(Self::Skipped),
            "message" | "app_mention" => parse_value(event).and_then(|message| {
                Ok(Self::Message { channel_id: parse_value(&event["channel"])?, message, edited_at: None })
            }),
            "reaction_added" if event["item"]["type"] == "message" => parse_value(event).map(Self::Reaction),
            "block_actions" => parse_value(payload).map(Self::BlockActions),
            "hello" => Ok(Self::Skipped),
            "" if !envelope.is_object() => Err("a malformed envelope: expected a JSON object".into()),
            "app_rate_limited" => Err("Slack is dropping events because the app exceeds its hourly limit".into()),
            "slash_commands" => parse_value(payload).map(Self::Command),
            _ => Err("an unsupported event type".into()),
        };
        let room_id = event["channel"].as_str().filter(|id| is_room_id(id));
        result.unwrap_or_else(|reason| Self::Ignored(Update::ignored(sender_id, room_id, reason)))
    }

    fn parse_edit(event: &Value) -> Result<Self, String> {
        let (mut current, previous) = (event["message"].clone(), &event["previous_message"]);
        if !current["edited"].is_object() {
            return Ok(Self::Skipped);
        }
        if current["ts"].is_null() {
            current["ts"] = previous["ts"].clone();
        }
        // A link preview or the first thread reply also causes a `message_changed` event.
        let render_markup =
            |message| parse_value::<SlackMessage>(message).ok().map(|message| message.render_own_markup());
        let is_same_content = render_markup(previous).is_none_or(|markup| Some(markup) == render_markup(&current));
        if is_same_content && current["text"] == previous["text"] && current["files"] == previous["files"] {
            return Ok(Self::Skipped);
        }
        let (channel_id, message) = (parse_value(&event["channel"])?, parse_value(&current)?);
        Ok(Self::Message { channel_id, message, edited_at: Some(parse_value(&event["ts"])?) })
    }

    /// Lists the users and channels whose names [`Self::into_update`] uses.
    pub fn list_named_ids(&self) -> Vec<String> {
        match self {
            Self::Message { message, .. } => message.list_named_ids(),
            Self::Reaction(reaction) => vec![reaction.user.clone()],
            Self::BlockActions(actions) => vec![actions.user.id.clone()],
            Self::Command(command) => vec![command.user_id.clone()],
            Self::Ignored(_) | Self::Skipped => Vec::new(),
        }
    }

    /// `now` is the time of a slash command, which has no timestamp.
    pub fn into_update(self, bot_id: &str, names: &Names, now: Timestamp) -> Option<Update> {
        Some(match self {
            Self::Message { channel_id, message, edited_at } => {
                match (message.translate(&channel_id, bot_id, names), edited_at) {
                    (Ok(message), None) => message.into(),
                    (Ok(message), Some(edited_at)) => mark_as_edit(message, edited_at).into(),
                    (Err(reason), _) => {
                        let room_id = is_room_id(&channel_id).then_some(&*channel_id);
                        Update::ignored(Some(message.sender_id()), room_id, reason)
                    }
                }
            }
            Self::Reaction(Reaction { user, reaction, item, item_user, event_ts }) => {
                let (from, scope) = (make_user(&user, UserKind::Human, names), get_chat_scope(&item.channel, &user));
                let (address, text) = (ChatAddress::new(&*item.channel), emoji::format_emoji(&reaction));
                Update::from(Message {
                    key: format!("{}/{}/reaction/{user}/{event_ts}", item.channel, item.ts),
                    kind: MessageKind::Reaction,
                    mentions_bot: item_user.as_deref() == Some(bot_id),
                    ..Message::new(item.ts.to_string(), address, scope, from, event_ts.to_timestamp(), text)
                })
            }
            Self::BlockActions(BlockActions { user, container, message, actions, trigger_id }) => {
                let thread = message.map_or(container.thread_ts, |message| message.get_thread_root());
                Update::ButtonClick(ButtonClick {
                    id: trigger_id,
                    from: make_user(&user.id, UserKind::Human, names),
                    scope: get_chat_scope(&container.channel_id, &user.id),
                    address: ChatAddress { chat: container.channel_id, thread: thread.map(|root| root.to_string()) },
                    data: actions.into_iter().next().map(|button| button.value).unwrap_or_default(),
                })
            }
            Self::Command(SlashCommand { user_id, channel_id, text, trigger_id }) => {
                let (from, scope) =
                    (make_user(&user_id, UserKind::Human, names), get_chat_scope(&channel_id, &user_id));
                let text = to_plain_text(text.trim().trim_start_matches(['/', '!']), names);
                let text = format!("/{}", if text.is_empty() { "help" } else { &text });
                let message =
                    Message::new(Ts::from(now).to_string(), ChatAddress::new(channel_id), scope, from, now, text);
                Message { key: format!("command/{trigger_id}"), mentions_bot: true, is_ephemeral: true, ..message }
                    .into()
            }
            Self::Ignored(update) => update,
            Self::Skipped => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn rejection_reason_omits_value_of_mistyped_field(
            subtype in "message_changed|file_share|channel_join",
            field in "ts|thread_ts|channel|files|attachments|latest_reply|message|previous_message|text",
            value in prop::sample::select(vec![json!("secret, expected secret"), json!(["secret"]), json!({ "a": "secret" }), json!(1), json!(null)]),
        ) {
            let mut event = json!({ "type": "message", "subtype": subtype, "channel": "C1", "user": "U1", "ts": "1.000001", "text": "a" });
            event["message"] = json!({ "edited": {}, "text": "b" });
            event[&field] = value;
            let update = Event::parse(&json!({ "payload": { "event": event } }), "U0").into_update("U0", &Names::new(), Timestamp(0));
            let leaks_value = matches!(&update, Some(Update::Ignored(rejected)) if rejected.reason.message.contains("secret"));
            prop_assert!(!leaks_value, "{:?}", update);
        }
    }
}
