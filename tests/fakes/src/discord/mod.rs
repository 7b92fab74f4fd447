//! A fake of Discord. This module simulates users; `api` serves the REST API, and `gateway` sends events.

mod api;
mod gateway;
mod markdown;
mod messages;
mod request;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use axum::body::Bytes;
use serde_json::{Value, json};
use tokio::sync::watch;

pub use gateway::{Gateway, GatewayCommand};

use crate::{BotMessage, FileKind, Platform, SECRET_MARKER, SharedState, UserMessage, is_bot};

pub const BOT_ID: &str = "700000000000000001";
pub const BOT_NAME: &str = "sluice_test_bot";
/// The bot's managed role. The bot also has `TEAM_ROLE`.
pub const BOT_ROLE: &str = "600000000000000001";
pub const TEAM_ROLE: &str = "600000000000000002";
pub const GUILD: &str = "500000000000000001";
/// The parent of every room.
pub const CATEGORY: &str = "500000000000000002";
pub const FORUM: &str = "400000000000000001";

const FIRST_USER_ID: u64 = 100_000_000_000_000_000;
const FIRST_DIRECT_CHAT_ID: u64 = 200_000_000_000_000_000;
const FIRST_ROOM_ID: u64 = 300_000_000_000_000_000;
const EPOCH: Duration = Duration::from_secs(1_420_070_400);

#[derive(Clone)]
pub struct Discord {
    pub address: SocketAddr,
    backend: Arc<Backend>,
}

#[derive(Default)]
struct Backend {
    state: SharedState,
    address: OnceLock<SocketAddr>,
    server: Mutex<ServerState>,
    /// Signals new events or commands to the gateway connections.
    changes: watch::Sender<()>,
}

/// Discord's server-side state.
#[derive(Default)]
pub struct ServerState {
    pub gateway: Gateway,
    /// Whether the Message Content intent is disabled in the developer portal.
    pub is_content_intent_disabled: bool,
    pub interactions_url: Option<String>,
    pub is_in_no_guild: bool,
    /// Whether the bot has Create Public Threads.
    pub may_create_threads: bool,
    /// The global application commands.
    pub commands: Vec<Value>,
    /// Whether the next request to open a direct chat fails with code 40003.
    pub rejects_next_direct_chat: bool,
    /// The maximum upload size in bytes. `None` is Discord's default.
    pub upload_limit: Option<usize>,
    /// Threads, and the channels that a test adds to the implicit rooms and direct chats.
    pub channels: HashMap<String, Value>,
    /// The channels in which the bot lacks View Channel.
    pub hidden_channels: HashSet<String>,
    /// The channels in which the bot lacks Read Message History.
    pub channels_without_history: HashSet<String>,
    /// The request limit and window length of each channel route. `None` is 20 requests in 100 ms.
    pub bucket: Option<(u32, Duration)>,
    /// The number of requests that exceeded a rate limit.
    pub rate_limited_count: usize,
    /// The method and path of each request, such as `GET channels/1/messages`, and its body.
    pub requests: Vec<(String, Value)>,
    /// The number of interactions that were acknowledged in time.
    pub acknowledged_count: usize,
    /// The text of each ephemeral response to an interaction.
    pub ephemeral_messages: Vec<String>,
    /// Whether new attachment URLs are already expired.
    pub issues_expired_urls: bool,
    /// Keyed by channel ID and message ID.
    messages: BTreeMap<(u64, u64), Value>,
    files: HashMap<String, Bytes>,
    /// The message that each recent nonce created.
    pub nonces: HashMap<String, Value>,
    /// The message ID, the emoji and the user number of each reaction by a user.
    user_reactions: Vec<(String, String, u32)>,
    /// The creation time and acknowledgement flag of each interaction token.
    interactions: HashMap<String, (Instant, bool)>,
    rate_limit_windows: HashMap<String, (Instant, u32)>,
    last_id: u64,
}

impl ServerState {
    pub fn reset_limits(&mut self) {
        self.bucket = None;
        self.rate_limit_windows.clear();
    }

    fn get_channel(&self, id: &str) -> Option<Value> {
        let parse_number = |first: u64| u32::try_from(id.parse::<u64>().ok()?.checked_sub(first)?).ok();
        let room = |kind| json!({ "id": id, "type": kind, "guild_id": GUILD, "parent_id": CATEGORY, "name": "room" });
        let direct = |number| json!({ "id": id, "type": 1, "recipients": [make_user(number)] });
        let mut channel = (self.channels.get(id).cloned())
            .or_else(|| parse_number(FIRST_DIRECT_CHAT_ID).map(direct))
            .or_else(|| parse_number(FIRST_ROOM_ID).map(|_| room(0)))
            .or_else(|| (id == FORUM).then(|| room(15)))?;
        channel["last_message_id"] = self.get_history(id).next_back().map(|last| last["id"].clone()).into();
        Some(channel)
    }

    /// Returns the messages of `channel`, oldest first.
    fn get_history(&self, channel: &str) -> impl DoubleEndedIterator<Item = &Value> {
        let channel = channel.parse().unwrap_or(0);
        self.messages.range((channel, 0)..=(channel, u64::MAX)).map(|(_, message)| message)
    }

    fn get_message(&self, channel: &str, id: &str) -> Option<Value> {
        self.messages.get(&(channel.parse().ok()?, id.parse().ok()?)).cloned()
    }
}

/// The first segment is the bot's ID in base64.
pub fn get_token() -> String {
    format!("NzAwMDAwMDAwMDAwMDAwMDAx.GaBcDe.{SECRET_MARKER}_0123456789abcdefghijklmn")
}

pub fn make_user(number: u32) -> Value {
    json!({ "id": Discord::get_user_id(number), "username": format!("user{number}"), "global_name": "Person", "discriminator": "0", "avatar": null, "bot": is_bot(number) })
}

pub fn make_bot_user() -> Value {
    json!({ "id": BOT_ID, "username": BOT_NAME, "global_name": null, "discriminator": "1234", "avatar": null, "bot": true })
}

fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn merge_fields(target: &mut Value, fields: Value) {
    target.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
}

fn format_timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time).to_string().replace('Z', "+00:00")
}

/// Returns `message` as a bot without the Message Content intent receives it.
fn strip_content(mut message: Value) -> Value {
    let is_for_bot =
        message["mentions"].as_array().unwrap().iter().chain([&message["author"]]).any(|item| item["id"] == BOT_ID);
    if !is_for_bot {
        merge_fields(&mut message, json!({ "content": "", "embeds": [], "attachments": [], "components": [] }));
    }
    message
}

impl Backend {
    fn lock_server(&self) -> MutexGuard<'_, ServerState> {
        self.server.lock().unwrap()
    }

    fn record_violation(&self, rule: impl Into<String>) {
        self.state.update(|state| state.violations.push(rule.into()));
    }

    fn generate_id(&self) -> String {
        let millis = self.state.now().duration_since(UNIX_EPOCH + EPOCH).unwrap().as_millis() as u64;
        let mut server = self.lock_server();
        server.last_id = (millis << 22).max(server.last_id + 1);
        server.last_id.to_string()
    }

    /// Returns the fields that every message has, with a new message ID.
    fn make_base_message(&self, author: Value, channel: &str) -> Value {
        json!({
            "id": self.generate_id(), "channel_id": channel, "author": author, "type": 0, "flags": 0, "content": "",
            "timestamp": format_timestamp(self.state.now()), "edited_timestamp": null, "tts": false, "pinned": false,
            "mention_everyone": false, "mentions": [], "mention_roles": [], "attachments": [], "embeds": [], "components": [],
        })
    }

    /// Stores `message` in its channel's history, and dispatches `event`.
    fn publish(&self, event: &str, message: &Value) {
        let key = |field| as_text(&message[field]).parse().unwrap();
        self.lock_server().messages.insert((key("channel_id"), key("id")), message.clone());
        let mut message = self.sign_attachment_urls(message.clone());
        message["channel_type"] =
            self.lock_server().get_channel(as_text(&message["channel_id"])).unwrap()["type"].take();
        self.dispatch_in(event, message);
    }

    /// Dispatches `event` with the `guild_id` of its channel.
    fn dispatch_in(&self, event: &str, mut data: Value) {
        let channel = self.lock_server().get_channel(as_text(&data["channel_id"])).unwrap();
        if let Some(guild) = channel.get("guild_id") {
            data["guild_id"] = guild.clone();
        }
        self.dispatch(event, data);
    }

    fn dispatch(&self, event: &str, data: Value) {
        self.lock_server().gateway.dispatch(event, &data);
        self.changes.send_replace(());
    }

    fn create_thread(&self, room: &str, id: &str, owner_id: &str, name: &str) -> Value {
        let thread = json!({
            "id": id, "type": 11, "guild_id": GUILD, "parent_id": room, "owner_id": owner_id, "name": name,
            "thread_metadata": { "archived": false },
        });
        self.lock_server().channels.insert(id.into(), thread.clone());
        self.dispatch("THREAD_CREATE", thread.clone());
        thread
    }

    /// Dispatches an interaction with `fields`, unless the application has an interactions URL.
    fn dispatch_interaction(&self, user_number: u32, channel: &str, fields: Value) {
        let id = self.generate_id();
        let token = format!("{SECRET_MARKER}{id}");
        let mut server = self.lock_server();
        server.interactions.insert(token.clone(), (Instant::now(), false));
        let mut interaction = json!({
            "id": id, "application_id": BOT_ID, "token": token, "version": 1, "channel_id": channel,
            "channel": server.get_channel(channel),
        });
        merge_fields(&mut interaction, fields);
        let uses_interactions_url = server.interactions_url.is_some();
        drop(server);
        if interaction["channel"]["type"] == 1 {
            interaction["user"] = make_user(user_number);
        } else {
            interaction["member"] = json!({ "user": make_user(user_number), "roles": [] });
        }
        if !uses_interactions_url {
            self.dispatch_in("INTERACTION_CREATE", interaction);
        }
    }

    fn create_attachment(&self, name: &str, mime: &str, bytes: Bytes) -> Value {
        let id = self.generate_id();
        let attachment = json!({ "id": id, "filename": name, "content_type": mime, "size": bytes.len() });
        self.lock_server().files.insert(id, bytes);
        attachment
    }

    /// Adds a newly signed URL to each attachment.
    fn sign_attachment_urls(&self, mut message: Value) -> Value {
        let now = self.state.now().duration_since(UNIX_EPOCH).unwrap().as_secs();
        let expiry = if self.lock_server().issues_expired_urls { now - 60 } else { now + 86_400 };
        for path in ["/attachments", "/referenced_message/attachments", "/message_snapshots/0/message/attachments"] {
            for file in message.pointer_mut(path).and_then(Value::as_array_mut).into_iter().flatten() {
                let (address, id) = (self.address.get().unwrap(), as_text(&file["id"]));
                file["url"] = format!("http://{address}/attachments/{id}?ex={expiry:x}&is={now:x}&hm=00&").into();
                file["proxy_url"] = file["url"].clone();
            }
        }
        message
    }
}

impl Discord {
    pub fn lock_server(&self) -> MutexGuard<'_, ServerState> {
        self.backend.lock_server()
    }

    /// Dispatches `event` unmodified, without storing a message.
    pub fn dispatch(&self, event: &str, data: Value) {
        self.backend.dispatch(event, data);
    }

    /// Posts a message with `fields`, and returns its ID.
    pub fn post_message(&self, from: u32, channel: &str, fields: Value) -> String {
        let mut message = self.backend.make_base_message(make_user(from), channel);
        merge_fields(&mut message, fields);
        self.backend.publish("MESSAGE_CREATE", &message);
        as_text(&message["id"]).into()
    }

    /// Merges `fields` into a message, as a pin or a link preview does.
    pub fn update_message(&self, channel: &str, id: &str, fields: Value) {
        let mut message = self.lock_server().get_message(channel, id).unwrap();
        merge_fields(&mut message, fields);
        self.backend.publish("MESSAGE_UPDATE", &message);
    }

    /// Stores a file, and returns the media item by which a component refers to it.
    pub fn add_media(&self, mime: &str, bytes: impl Into<Bytes>) -> Value {
        let file = self.backend.create_attachment("media", mime, bytes.into());
        let file = self.backend.sign_attachment_urls(json!({ "attachments": [file] }))["attachments"][0].take();
        json!({ "url": file["url"], "attachment_id": file["id"], "content_type": mime })
    }

    /// Queues `command` for the open gateway connection.
    pub fn send_gateway_command(&self, command: GatewayCommand) {
        self.lock_server().gateway.commands.push_back(command);
        self.backend.changes.send_replace(());
    }
}

impl Platform for Discord {
    const NAME: &'static str = "discord";
    const COMMAND_PREFIX: char = '!';
    const MAX_TEXT_LENGTH: usize = 2000;
    const SUPPORTS_QUOTES: bool = true;

    async fn start() -> Self {
        let backend = Arc::<Backend>::default();
        let address = backend.state.serve(api::build_router(backend.clone())).await;
        backend.address.set(address).unwrap();
        Self { address, backend }
    }

    fn state(&self) -> &SharedState {
        &self.backend.state
    }

    fn get_env(&self) -> Vec<(&'static str, String)> {
        vec![("DISCORD_BOT_TOKEN", get_token()), ("DISCORD_API_URL", format!("http://{}", self.address))]
    }

    fn get_user_id(number: u32) -> String {
        (FIRST_USER_ID + u64::from(number)).to_string()
    }

    fn get_room_id(number: u32) -> String {
        (FIRST_ROOM_ID + u64::from(number)).to_string()
    }

    fn get_direct_chat_id(number: u32) -> String {
        (FIRST_DIRECT_CHAT_ID + u64::from(number)).to_string()
    }

    fn open_thread(&self, room: &str) -> String {
        let id = self.backend.generate_id();
        self.open_thread_under(room, &id)
    }

    fn open_thread_under(&self, room: &str, message: &str) -> String {
        self.backend.create_thread(room, message, &Self::get_user_id(1), "thread");
        message.into()
    }

    fn expire_sessions(&self) {
        self.lock_server().gateway.expire_sessions();
    }

    fn send_message(&self, input: UserMessage) -> String {
        let channel = input.thread.unwrap_or(input.chat);
        let mut mentions: Vec<Value> =
            input.mention.then(make_bot_user).into_iter().chain(input.mentioned_user.map(make_user)).collect();
        let content =
            mentions.iter().map(|user| format!("<@{}> ", as_text(&user["id"]))).chain([input.text]).collect::<String>();
        let mut fields = json!({ "content": content, "timestamp": format_timestamp(self.state().now() - input.age) });
        if let Some(file) = input.file {
            let (mime, flags) = match file.kind {
                FileKind::Photo => ("image/jpeg", 0),
                FileKind::Voice => ("audio/ogg", 1 << 13),
                FileKind::Document => ("application/pdf", 0),
            };
            let attachment = self.backend.create_attachment(&file.name, mime, file.bytes.into());
            merge_fields(&mut fields, json!({ "attachments": [attachment], "flags": flags }));
        }
        if let Some(id) = input.reply_to {
            let mut referenced = self.lock_server().get_message(&channel, &id).unwrap();
            referenced.as_object_mut().unwrap().remove("referenced_message");
            mentions.push(referenced["author"].clone());
            let reference = json!({ "type": 0, "channel_id": channel, "message_id": id });
            merge_fields(
                &mut fields,
                json!({ "type": 19, "message_reference": reference, "referenced_message": referenced }),
            );
        }
        fields["mentions"] = mentions.into();
        if input.forwarded {
            let reference =
                json!({ "type": 1, "channel_id": Self::get_room_id(666), "message_id": self.backend.generate_id() });
            fields = json!({ "flags": 1 << 14, "message_reference": reference, "message_snapshots": [{ "message": fields }] });
        }
        self.post_message(input.from, &channel, fields)
    }

    fn edit_message(&self, chat: &str, message: &str, text: &str) {
        self.update_message(
            chat,
            message,
            json!({ "content": text, "edited_timestamp": format_timestamp(self.state().now()) }),
        );
    }

    fn add_reaction(&self, user_number: u32, chat: &str, message: &str, emoji: &str) {
        let author = self.lock_server().get_message(chat, message).unwrap()["author"]["id"].take();
        self.lock_server().user_reactions.push((message.into(), emoji.into(), user_number));
        let mut reaction = json!({
            "user_id": Self::get_user_id(user_number), "channel_id": chat, "message_id": message, "message_author_id": author,
            "emoji": { "id": null, "name": emoji }, "burst": false, "type": 0,
        });
        if self.lock_server().get_channel(chat).unwrap()["type"] != 1 {
            reaction["member"] = json!({ "user": make_user(user_number), "roles": [] });
        }
        self.backend.dispatch_in("MESSAGE_REACTION_ADD", reaction);
    }

    fn click_button(&self, user_number: u32, message: &BotMessage, label: &str) {
        let (_, data) = message.buttons.iter().find(|(text, _)| text == label).unwrap();
        let channel = message.thread.as_ref().unwrap_or(&message.chat);
        let message = self.lock_server().get_message(channel, &message.id);
        let fields = json!({ "type": 3, "message": message, "data": { "component_type": 2, "custom_id": data } });
        self.backend.dispatch_interaction(user_number, channel, fields);
    }

    fn send_native_command(&self, user_number: u32, chat: &str, name: &str, arguments: &str) {
        let mut data = json!({ "id": "1", "type": 1, "name": name });
        if !arguments.is_empty() {
            data["options"] = json!([{ "type": 3, "name": "arguments", "value": arguments }]);
        }
        self.backend.dispatch_interaction(user_number, chat, json!({ "type": 2, "data": data }));
    }
}
