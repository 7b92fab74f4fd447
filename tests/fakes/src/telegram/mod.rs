//! A fake of Telegram. This module simulates users; `api` serves the Bot API.

mod api;
mod progress;

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::UNIX_EPOCH;

use axum::body::Bytes;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{BotMessage, FileKind, Platform, SECRET_MARKER, SharedState, UserMessage, is_bot};

pub const BOT_ID: i64 = 7_000_000_001;
pub const BOT_NAME: &str = "sluice_test_bot";

#[derive(Clone)]
pub struct Telegram {
    pub address: SocketAddr,
    backend: Arc<Backend>,
}

#[derive(Default)]
struct Backend {
    state: SharedState,
    server: Mutex<ServerState>,
    /// Signals a new update, or a new poll that terminates the pending one.
    changes: watch::Sender<()>,
}

/// Telegram's server-side state.
#[derive(Default)]
pub struct ServerState {
    /// The unacknowledged updates.
    pub updates: VecDeque<Value>,
    pub last_update_id: i64,
    pub has_webhook: bool,
    /// Whether the bot receives only the group messages that are addressed to it.
    pub privacy_mode: bool,
    /// The number of further formatted messages to reject.
    pub formatting_rejection_count: usize,
    /// Maps group IDs to the IDs of the supergroups that replaced them.
    pub migrated_chats: HashMap<i64, i64>,
    /// The method and parameters of each request.
    pub requests: Vec<(String, Value)>,
    pub files: HashMap<String, Bytes>,
    /// The command menu.
    pub commands: Vec<Value>,
    allowed_updates: Vec<String>,
    last_poll_id: u64,
    last_offset: Option<(i64, tokio::time::Instant)>,
    last_message_id: i64,
    messages: HashMap<(i64, i64), Value>,
}

pub fn get_token() -> String {
    format!("{BOT_ID}:AAH-{SECRET_MARKER}_0123456789abcdefgh")
}

pub fn make_user(number: u32) -> Value {
    json!({ "id": Telegram::get_user_id(number).parse::<i64>().unwrap(), "is_bot": is_bot(number), "first_name": "Person", "username": format!("user{number}") })
}

fn make_bot_user() -> Value {
    json!({ "id": BOT_ID, "is_bot": true, "first_name": "Sluice", "username": BOT_NAME })
}

fn make_chat(id: i64) -> Value {
    if id < 0 {
        json!({ "id": id, "type": "supergroup", "title": "Room" })
    } else {
        json!({ "id": id, "type": "private", "first_name": "Person" })
    }
}

impl Backend {
    fn lock_server(&self) -> MutexGuard<'_, ServerState> {
        self.server.lock().unwrap()
    }

    fn get_unix_time(&self) -> u64 {
        self.state.now().duration_since(UNIX_EPOCH).unwrap().as_secs()
    }

    /// Returns the fields that every message has, with a new message ID.
    fn make_base_message(&self, from: Value, chat_id: i64, thread: Option<i64>) -> Value {
        let mut server = self.lock_server();
        server.last_message_id += 1;
        let mut message = json!({ "message_id": 100 + server.last_message_id, "from": from, "chat": make_chat(chat_id), "date": self.get_unix_time() });
        if let Some(thread) = thread {
            (message["message_thread_id"], message["is_topic_message"]) = (thread.into(), true.into());
            message["reply_to_message"] = json!({ "message_id": thread, "from": make_user(1), "chat": make_chat(chat_id), "date": 1, "forum_topic_created": { "name": "Topic" } });
        }
        message
    }

    fn store_message(&self, message: &Value) {
        self.lock_server().messages.insert(
            (message["chat"]["id"].as_i64().unwrap(), message["message_id"].as_i64().unwrap()),
            message.clone(),
        );
    }

    fn find_message(&self, chat: &str, message: &str) -> Value {
        self.lock_server().messages[&(chat.parse().unwrap(), message.parse().unwrap())].clone()
    }
}

impl Telegram {
    pub fn lock_server(&self) -> MutexGuard<'_, ServerState> {
        self.backend.lock_server()
    }

    /// Queues `update` with the next update ID.
    pub fn push_update(&self, mut update: Value) {
        let mut server = self.lock_server();
        server.last_update_id += 1;
        update["update_id"] = server.last_update_id.into();
        server.updates.push_back(update);
        self.backend.changes.send_replace(());
    }

    /// Returns a message without content, for [`Self::push_update`].
    pub fn make_base_message(&self, from: u32, chat: &str) -> Value {
        self.backend.make_base_message(make_user(from), chat.parse().unwrap(), None)
    }

    /// Stores `bytes` as a downloadable file, and returns its file object.
    pub fn add_file(&self, bytes: impl Into<Bytes>) -> Value {
        let (mut server, bytes) = (self.lock_server(), bytes.into());
        let id = format!("file-{}", server.files.len());
        let fields = json!({ "file_id": id, "file_unique_id": format!("u{id}"), "file_size": bytes.len(), "width": 800, "height": 600 });
        server.files.insert(id, bytes);
        fields
    }
}

impl Platform for Telegram {
    const NAME: &'static str = "telegram";
    const COMMAND_PREFIX: char = '/';
    const MAX_TEXT_LENGTH: usize = 4096;
    const SUPPORTS_QUOTES: bool = true;

    async fn start() -> Self {
        let backend = Arc::<Backend>::default();
        Self { address: backend.state.serve(api::build_router(backend.clone())).await, backend }
    }

    fn state(&self) -> &SharedState {
        &self.backend.state
    }

    fn get_env(&self) -> Vec<(&'static str, String)> {
        vec![("TELEGRAM_BOT_TOKEN", get_token()), ("TELEGRAM_API_URL", format!("http://{}", self.address))]
    }

    fn get_user_id(number: u32) -> String {
        (5_000_000_000 + u64::from(number)).to_string()
    }

    fn get_room_id(number: u32) -> String {
        (-1_001_650_000_000 - i64::from(number)).to_string()
    }

    fn get_direct_chat_id(number: u32) -> String {
        Self::get_user_id(number)
    }

    fn open_thread(&self, room: &str) -> String {
        self.make_base_message(1, room)["message_id"].to_string()
    }

    fn send_message(&self, input: UserMessage) -> String {
        let mut message = self.backend.make_base_message(
            make_user(input.from),
            input.chat.parse().unwrap(),
            input.thread.map(|thread| thread.parse().unwrap()),
        );
        message["date"] = (self.backend.get_unix_time() - input.age.as_secs()).into();
        let (text, entities) =
            if input.file.is_some() { ("caption", "caption_entities") } else { ("text", "entities") };
        let mut prefix = String::new();
        let mentioned_user = input.mentioned_user.map(|number| format!("user{number}"));
        for name in input.mention.then_some(BOT_NAME).into_iter().chain(mentioned_user.as_deref()) {
            let mut mentions = message[entities].as_array().cloned().unwrap_or_default();
            mentions.push(json!({ "type": "mention", "offset": prefix.len(), "length": name.len() + 1 }));
            message[entities] = mentions.into();
            prefix += &format!("@{name} ");
        }
        if !(prefix.is_empty() && input.text.is_empty()) {
            message[text] = (prefix + &input.text).into();
        }
        if let Some(referenced) = &input.reply_to {
            message["reply_to_message"] = self.backend.find_message(&input.chat, referenced);
            message["reply_to_message"].as_object_mut().unwrap().remove("reply_to_message");
        }
        if input.forwarded {
            message["forward_origin"] = json!({ "type": "user", "date": 1, "sender_user": make_user(666) });
        }
        if let Some(file) = input.file {
            let mut fields = self.add_file(file.bytes);
            match file.kind {
                FileKind::Photo => {
                    message["photo"] =
                        json!([{ "file_id": "thumbnail", "file_unique_id": "t", "width": 90, "height": 60 }, fields])
                }
                FileKind::Voice => message["voice"] = fields,
                FileKind::Document => {
                    fields["file_name"] = file.name.into();
                    message["document"] = fields;
                }
            }
        }
        self.backend.store_message(&message);
        self.push_update(json!({ "message": message }));
        message["message_id"].to_string()
    }

    fn send_native_command(&self, user_number: u32, chat: &str, name: &str, arguments: &str) {
        let command = if chat.starts_with('-') { format!("/{name}@{BOT_NAME}") } else { format!("/{name}") };
        let mut message = self.make_base_message(user_number, chat);
        message["text"] = format!("{command} {arguments}").trim_end().into();
        message["entities"] = json!([{ "type": "bot_command", "offset": 0, "length": command.len() }]);
        self.backend.store_message(&message);
        self.push_update(json!({ "message": message }));
    }

    fn edit_message(&self, chat: &str, message: &str, text: &str) {
        let mut message = self.backend.find_message(chat, message);
        (message["text"], message["edit_date"]) = (text.into(), self.backend.get_unix_time().into());
        self.backend.store_message(&message);
        self.push_update(json!({ "edited_message": message }));
    }

    /// Telegram sends this update only if it is in `allowed_updates`.
    fn add_reaction(&self, user_number: u32, chat_id: &str, message: &str, emoji: &str) {
        if self.lock_server().allowed_updates.iter().any(|kind| kind == "message_reaction") {
            self.push_update(json!({ "message_reaction": {
                "chat": make_chat(chat_id.parse().unwrap()), "message_id": message.parse::<i64>().unwrap(), "user": make_user(user_number),
                "date": self.backend.get_unix_time(), "old_reaction": [], "new_reaction": [{ "type": "emoji", "emoji": emoji }],
            } }));
        }
    }

    fn click_button(&self, user_number: u32, message: &BotMessage, label: &str) {
        let (_, data) = message.buttons.iter().find(|(text, _)| text == label).unwrap();
        let (id, message) = (fastrand::u64(..).to_string(), self.backend.find_message(&message.chat, &message.id));
        self.push_update(json!({ "callback_query": { "id": id, "from": make_user(user_number), "message": message, "chat_instance": "1", "data": data } }));
    }
}
