//! A fake of Slack. This module simulates users; `api` serves the Web API, and `socket` serves Socket Mode.

mod api;
mod blocks;
mod files;
mod history;
mod request;
mod socket;
mod streams;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, UNIX_EPOCH};

use axum::body::Bytes;
use serde_json::{Value, json};

use crate::{BotMessage, File, FileKind, Platform, SECRET_MARKER, SharedState, UserMessage, is_bot};

pub const APP_ID: &str = "A0SLUICE01";
pub const BOT_USER_ID: &str = "U0SLUICEBOT";
pub const BOT_NAME: &str = "sluice";
const BOT_ID: &str = "B0SLUICEBOT";
const TEAM_ID: &str = "T0TEAM0001";
/// The app's initial scopes. With `app_mentions:read`, a mention in a room produces two events.
const SCOPES: &str = "chat:write im:history im:read im:write channels:history groups:history mpim:history files:read \
    files:write reactions:read reactions:write users:read app_mentions:read commands channels:read groups:read";
/// The names and characters of the workspace's emoji.
const EMOJI: [(&str, &str); 7] = [
    ("+1", "👍"),
    ("-1", "👎"),
    ("eyes", "👀"),
    ("fire", "🔥"),
    ("thinking_face", "🤔"),
    ("hourglass_flowing_sand", "⏳"),
    ("shipit", ":shipit:"),
];

#[derive(Clone)]
pub struct Slack {
    pub address: SocketAddr,
    backend: Arc<Backend>,
}

#[derive(Default)]
struct Backend {
    state: SharedState,
    server: Mutex<ServerState>,
}

/// Slack's server-side state.
#[derive(Default)]
pub struct ServerState {
    /// The scopes of the bot token.
    pub scopes: BTreeSet<String>,
    pub app_token_lacks_scope: bool,
    /// The ID of the app that issued the bot token.
    pub bot_app_id: String,
    /// The rooms of which the bot is not a member.
    pub unjoined_rooms: BTreeSet<String>,
    /// The number of sockets that other clients have open.
    pub other_connection_count: usize,
    /// Whether events go to one of those sockets, which acknowledges them.
    pub diverts_events: bool,
    /// The maximum size of a history page, regardless of `limit`.
    pub page_size: usize,
    /// The minimum interval between history requests for one conversation, as for a distributed app.
    pub history_interval: Option<Duration>,
    /// Pairs of method and error code; each fails one request. `ratelimited` is HTTP 429, and an empty code lets the
    /// request succeed.
    pub errors: Vec<(&'static str, &'static str)>,
    /// Requests for these conversation IDs or method names block until the entry is removed.
    pub stalled: BTreeSet<String>,
    /// Requests for these conversation IDs fail with `internal_error`.
    pub failing: BTreeSet<String>,
    /// The method and arguments of each request.
    pub requests: Vec<(String, Value)>,
    /// The number of requests that arrived before `Retry-After` had elapsed.
    pub early_retry_count: usize,
    /// The IDs of the unacknowledged envelopes.
    pub unacknowledged: BTreeSet<String>,
    /// The bot's reactions, as chat ID, message ID and emoji name.
    pub reactions: BTreeSet<(String, String, String)>,
    /// The URL to which downloads are redirected.
    pub download_redirect: Option<String>,
    /// The IDs of the streams that have not been stopped.
    active_streams: BTreeSet<String>,
    origin: String,
    rate_limit_deadlines: HashMap<String, Instant>,
    sockets: Vec<socket::SocketHandle>,
    tickets: BTreeSet<String>,
    last_ts: u128,
    /// Keyed by chat ID, then by message ID.
    messages: HashMap<String, BTreeMap<String, Value>>,
    files: HashMap<String, (Value, Option<Bytes>)>,
}

pub fn get_bot_token() -> String {
    format!("xoxb-1000-2000-{SECRET_MARKER}Bot")
}

pub fn get_app_token() -> String {
    format!("xapp-1-{APP_ID}-3000-{SECRET_MARKER}App")
}

/// Extracts the user number from a user ID or direct chat ID.
fn parse_number(id: &str) -> Option<u32> {
    id.get(1..)?.parse().ok()
}

/// Returns the `channel_type` of `channel` and the scope that is required to read it.
fn get_conversation_type(channel: &str) -> Option<(&'static str, &'static str)> {
    match channel.get(..2)? {
        "GM" => Some(("mpim", "mpim:history")),
        id if id.starts_with('G') => Some(("group", "groups:history")),
        id if id.starts_with('C') => Some(("channel", "channels:history")),
        id if id.starts_with('D') => Some(("im", "im:history")),
        _ => None,
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn merge_objects(mut object: Value, fields: Value) -> Value {
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

impl Backend {
    fn lock_server(&self) -> MutexGuard<'_, ServerState> {
        self.server.lock().unwrap()
    }

    fn generate_ts(&self, age: Duration) -> String {
        let now = self.state.now().duration_since(UNIX_EPOCH).unwrap().as_micros();
        let mut server = self.lock_server();
        server.last_ts = now.max(server.last_ts + 1);
        let micros = server.last_ts - age.as_micros();
        format!("{}.{:06}", micros / 1_000_000, micros % 1_000_000)
    }

    fn find_message(&self, channel: &str, ts: &str) -> Option<Value> {
        self.lock_server().messages.get(channel)?.get(ts).cloned()
    }

    fn store_message(&self, channel: &str, message: &Value) {
        let ts = message["ts"].as_str().unwrap().to_owned();
        self.lock_server().messages.entry(channel.into()).or_default().insert(ts, message.clone());
    }

    /// Stores and publishes `message`, in the thread of `reply_to` if that message exists.
    fn post_message(
        self: &Arc<Self>,
        channel: &str,
        mut message: Value,
        reply_to: Option<&str>,
        age: Duration,
    ) -> Value {
        (message["type"], message["ts"]) = ("message".into(), self.generate_ts(age).into());
        if let Some(referenced) = reply_to.and_then(|ts| self.find_message(channel, ts)) {
            let mut root =
                referenced["thread_ts"].as_str().and_then(|ts| self.find_message(channel, ts)).unwrap_or(referenced);
            (message["thread_ts"], message["parent_user_id"]) = (root["ts"].clone(), root["user"].clone());
            let mut users = root["reply_users"].as_array().cloned().unwrap_or_default();
            users.extend((!users.contains(&message["user"])).then(|| message["user"].clone()));
            (root["thread_ts"], root["latest_reply"], root["reply_users"]) =
                (root["ts"].clone(), message["ts"].clone(), users.into());
            self.store_message(channel, &root);
        }
        self.store_message(channel, &message);
        self.publish_message(channel, message.clone());
        message
    }

    /// Merges `fields` into `previous` and publishes `message_changed`.
    fn update_message(self: &Arc<Self>, channel: &str, previous: Value, fields: Value) {
        let ts = self.generate_ts(Duration::ZERO);
        let mut message = merge_objects(previous.clone(), fields);
        message["edited"] = json!({ "user": message["user"], "ts": format!("{}.000000", &ts[..10]) });
        self.store_message(channel, &message);
        let change = json!({ "type": "message", "subtype": "message_changed", "hidden": true, "ts": ts });
        self.publish_message(
            channel,
            merge_objects(change, json!({ "message": message, "previous_message": previous })),
        );
    }

    fn publish_message(self: &Arc<Self>, channel: &str, message: Value) {
        let (kind, scope) = get_conversation_type(channel).unwrap();
        let event = merge_objects(message.clone(), json!({ "channel": channel, "event_ts": message["ts"] }));
        let current = if event["subtype"] == "message_changed" { &event["message"] } else { &event };
        if kind != "im" && current["text"].as_str().is_some_and(|text| text.contains(&format!("<@{BOT_USER_ID}>"))) {
            self.publish(
                channel,
                "app_mentions:read",
                merge_objects(current.clone(), json!({ "type": "app_mention", "channel": channel })),
            );
        }
        self.publish(channel, scope, merge_objects(event, json!({ "channel_type": kind })));
    }

    fn publish_reaction(self: &Arc<Self>, user: &str, channel: &str, ts: &str, name: &str) {
        let event = json!({
            "type": "reaction_added", "user": user, "reaction": name, "item": { "type": "message", "channel": channel, "ts": ts },
            "item_user": self.find_message(channel, ts).unwrap()["user"], "event_ts": self.generate_ts(Duration::ZERO),
        });
        self.publish(channel, "reactions:read", event);
    }

    fn publish(self: &Arc<Self>, channel: &str, scope: &str, event: Value) {
        let is_subscribed =
            |server: MutexGuard<ServerState>| server.scopes.contains(scope) && !server.unjoined_rooms.contains(channel);
        if is_subscribed(self.lock_server()) {
            let id = format!("Ev{}", fastrand::u64(..));
            let payload = json!({ "type": "event_callback", "team_id": TEAM_ID, "api_app_id": APP_ID, "event_id": id, "event": event });
            self.deliver(json!({ "type": "events_api", "payload": payload }));
        }
    }
}

impl Slack {
    pub fn lock_server(&self) -> MutexGuard<'_, ServerState> {
        self.backend.lock_server()
    }

    /// Sends `envelope` with a new envelope ID.
    pub fn deliver(&self, envelope: Value) {
        self.backend.deliver(envelope);
    }

    /// Posts a message with `fields`, by default from `user1`. Returns its ID.
    pub fn post_message(&self, channel: &str, fields: Value) -> String {
        let thread = fields["thread_ts"].as_str().map(str::to_owned);
        let message = merge_objects(json!({ "user": Self::get_user_id(1), "team": TEAM_ID }), fields);
        self.backend.post_message(channel, message, thread.as_deref(), Duration::ZERO)["ts"].as_str().unwrap().into()
    }

    /// Merges `fields` into `message`, as an edit.
    pub fn update_message(&self, channel: &str, message: &str, fields: Value) {
        self.backend.update_message(channel, self.backend.find_message(channel, message).unwrap(), fields);
    }

    /// Stores a downloadable file, and returns its file object.
    pub fn add_file(&self, file: File) -> Value {
        let mut fields = self.backend.create_file(&file.name, file.bytes.len(), Some(file.bytes.into()));
        match file.kind {
            FileKind::Photo => fields["mimetype"] = "image/jpeg".into(),
            FileKind::Voice => (fields["mimetype"], fields["subtype"]) = ("audio/mp4".into(), "slack_audio".into()),
            FileKind::Document => {}
        }
        fields
    }
}

impl Platform for Slack {
    const NAME: &'static str = "slack";
    const COMMAND_PREFIX: char = '!';
    const MAX_TEXT_LENGTH: usize = 4000;
    const SUPPORTS_QUOTES: bool = false;

    async fn start() -> Self {
        let backend = Arc::<Backend>::default();
        let address = backend.state.serve(api::build_router(backend.clone())).await;
        *backend.lock_server() = ServerState {
            scopes: SCOPES.split(' ').map(Into::into).collect(),
            bot_app_id: APP_ID.into(),
            page_size: 100,
            origin: address.to_string(),
            ..ServerState::default()
        };
        Self { address, backend }
    }

    fn state(&self) -> &SharedState {
        &self.backend.state
    }

    fn get_env(&self) -> Vec<(&'static str, String)> {
        let url = format!("http://{}/api", self.address);
        vec![("SLACK_BOT_TOKEN", get_bot_token()), ("SLACK_APP_TOKEN", get_app_token()), ("SLACK_API_URL", url)]
    }

    fn get_user_id(number: u32) -> String {
        format!("U{number:010}")
    }

    fn get_room_id(number: u32) -> String {
        format!("C{number:010}")
    }

    fn get_direct_chat_id(number: u32) -> String {
        format!("D{number:010}")
    }

    /// The thread's root message predates the app.
    fn open_thread(&self, room: &str) -> String {
        let ts = self.backend.generate_ts(Duration::from_secs(3600));
        self.backend.store_message(
            room,
            &json!({ "type": "message", "user": Self::get_user_id(77), "text": "a topic", "ts": ts }),
        );
        ts
    }

    fn send_message(&self, input: UserMessage) -> String {
        let mention = if input.mention { format!("<@{BOT_USER_ID}> ") } else { String::new() };
        let mention = mention
            + &input.mentioned_user.map(|number| format!("<@{}> ", Self::get_user_id(number))).unwrap_or_default();
        let mut message = json!({ "user": Self::get_user_id(input.from), "team": TEAM_ID, "text": mention.clone() + &escape(&input.text) });
        if is_bot(input.from) {
            message["bot_id"] = format!("B{:010}", input.from).into();
        }
        if input.forwarded {
            let share = json!({ "is_share": true, "is_msg_unfurl": true, "author_name": "user666", "text": escape(&input.text) });
            (message["text"], message["attachments"]) = (mention.into(), json!([share]));
        }
        if let Some(file) = input.file {
            (message["subtype"], message["files"]) = ("file_share".into(), json!([self.add_file(file)]));
        }
        let stored =
            self.backend.post_message(&input.chat, message, input.thread.or(input.reply_to).as_deref(), input.age);
        stored["ts"].as_str().unwrap().into()
    }

    fn send_native_command(&self, user_number: u32, chat: &str, name: &str, arguments: &str) {
        self.deliver(json!({ "type": "slash_commands", "payload": {
            "command": "/sluice", "text": escape(format!("{name} {arguments}").trim_end()), "channel_id": chat, "team_id": TEAM_ID,
            "user_id": Self::get_user_id(user_number), "trigger_id": fastrand::u64(..).to_string(),
        } }));
    }

    fn edit_message(&self, chat: &str, message: &str, text: &str) {
        self.update_message(chat, message, json!({ "text": escape(text) }));
    }

    fn add_reaction(&self, user_number: u32, chat: &str, message: &str, emoji: &str) {
        let (name, _) = EMOJI.iter().find(|(_, known)| *known == emoji).unwrap();
        let mut stored = self.backend.find_message(chat, message).unwrap();
        let mut reactions = stored["reactions"].as_array().cloned().unwrap_or_default();
        reactions.push(json!({ "name": name, "users": [Self::get_user_id(user_number)], "count": 1 }));
        stored["reactions"] = reactions.into();
        self.backend.store_message(chat, &stored);
        self.backend.publish_reaction(&Self::get_user_id(user_number), chat, message, name);
    }

    fn click_button(&self, user_number: u32, bot_message: &BotMessage, label: &str) {
        let (_, value) = bot_message.buttons.iter().find(|(text, _)| text == label).unwrap();
        let message = self.backend.find_message(&bot_message.chat, &bot_message.id).unwrap();
        let container = json!({ "type": "message", "channel_id": bot_message.chat, "message_ts": bot_message.id, "thread_ts": message["thread_ts"] });
        self.deliver(json!({ "type": "interactive", "payload": {
            "type": "block_actions", "user": { "id": Self::get_user_id(user_number), "team_id": TEAM_ID }, "container": container,
            "channel": { "id": bot_message.chat }, "message": message, "actions": [{ "type": "button", "value": value }],
        } }));
    }
}
