//! The browsers of the conformance suite's users, as a [`Platform`].
//!
//! Messages and clicks go through the HTTP API and are retried while no server listens, as the page does. The suite needs
//! fixed sender IDs and synchronous results, so sessions, message IDs and the bot's messages use the history file.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, params};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use sluice_fakes::json::LONE_SURROGATE;
use sluice_fakes::{BotMessage, FileKind, Platform, Reaction, SharedState, UserMessage};
use tokio::sync::mpsc;

use super::client::{Browser, flatten_text, generate_key};
use crate::support::find_free_port;

pub struct Browsers {
    port: u16,
    history: Arc<History>,
    requests: mpsc::UnboundedSender<(u32, Request)>,
    /// The users who have been given a session. A revoked session is not created again.
    known_users: Mutex<HashSet<u32>>,
}

#[derive(Default)]
struct History {
    path: OnceLock<PathBuf>,
    state: SharedState,
    /// The sum of all revisions when `state` was last refreshed.
    revision_sum: Mutex<i64>,
}

enum Request {
    /// The draft, and when it was written.
    Message(Value, SystemTime),
    Click(Value),
}

impl History {
    /// No connection is kept, because a test that reads the state directory would release its file locks.
    fn connect(&self) -> Connection {
        let connection = Connection::open(self.path.get().unwrap()).unwrap();
        connection.busy_timeout(Duration::from_secs(10)).unwrap();
        connection.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).unwrap();
        connection.execute_batch("PRAGMA synchronous = OFF").unwrap();
        connection
    }

    /// Copies what the browsers would display into `state`.
    fn refresh_state(&self) {
        if !self.path.get().is_some_and(|path| path.exists()) {
            return;
        }
        let connection = self.connect();
        let sum_query = "SELECT coalesce(sum(revision), 0) FROM messages";
        let revision_sum = connection.query_row(sum_query, [], |row| row.get(0)).unwrap();
        if std::mem::replace(&mut *self.revision_sum.lock().unwrap(), revision_sum) == revision_sum {
            return;
        }
        let query =
            "SELECT messages.id, chat, nullif(conversation, ''), text, buttons, name, content, reaction, is_working,
                            is_inbound, CAST(quoted_id AS TEXT)
                     FROM messages LEFT JOIN files ON message_id = messages.id ORDER BY messages.id";
        let mut statement = connection.prepare(query).unwrap();
        let mut rows = statement.query([]).unwrap();
        let (mut messages, mut reactions, mut typing) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(row) = rows.next().unwrap() {
            let read_json = |index| serde_json::from_str::<Value>(&row.get_unwrap::<_, String>(index)).unwrap();
            let (id, chat) = (row.get_unwrap::<_, i64>(0).to_string(), row.get_unwrap::<_, String>(1));
            let emoji: Option<String> = row.get_unwrap(7);
            reactions.extend(emoji.map(|emoji| Reaction { chat: chat.clone(), message: id.clone(), emoji }));
            typing.extend(row.get_unwrap::<_, bool>(8).then(|| chat.clone()));
            if !row.get_unwrap::<_, bool>(9) {
                let (thread, reply_to) = (row.get_unwrap(2), row.get_unwrap(10));
                let mut message = BotMessage { id, chat, thread, reply_to, ..BotMessage::default() };
                message.text = flatten_text(&read_json(3), &mut message.styles);
                let convert_button =
                    |button: &Value| ["label", "data"].map(|key| button[key].as_str().unwrap().to_owned()).into();
                message.buttons = read_json(4).as_array().unwrap().iter().map(convert_button).collect();
                message.file =
                    row.get_unwrap::<_, Option<String>>(5).map(|name| (name, row.get_unwrap::<_, Vec<u8>>(6).into()));
                messages.push(message);
            }
        }
        self.state.update(|state| (state.bot_messages, state.reactions, state.typing) = (messages, reactions, typing));
    }
}

async fn send_requests(port: u16, mut requests: mpsc::UnboundedReceiver<(u32, Request)>) {
    let mut browser = Browser::new(port);
    while let Some((user_number, request)) = requests.recv().await {
        browser.cookie = format!("sluice_session_{port}=token-{user_number}");
        loop {
            let builder = match &request {
                Request::Message(draft, written_at) => {
                    let mut draft = draft.clone();
                    draft["age_ms"] = json!(written_at.elapsed().unwrap_or_default().as_millis() as u64);
                    browser.build_draft(draft.to_string().replace(LONE_SURROGATE, r"\ud83d"))
                }
                Request::Click(click) => browser.post("clicks").json(click),
            };
            match builder.header("User-Agent", format!("user{user_number}")).send().await {
                Ok(response) if response.status().is_success() => break,
                // Some tests expect this. It is printed if a test fails, as when it clicks in another user's chat.
                Ok(response) if response.status().is_client_error() => {
                    break eprintln!("The request of user {user_number} was refused: {:?}", response.text().await);
                }
                _ => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }
}

impl Browsers {
    fn enqueue_request(&self, user_number: u32, request: Request) {
        if self.known_users.lock().unwrap().insert(user_number) {
            let row = (Self::get_user_id(user_number), hex::encode(Sha256::digest(format!("token-{user_number}"))));
            self.history.connect().execute("INSERT INTO browsers VALUES (?, ?, 0, unixepoch() * 1000)", row).unwrap();
        }
        assert!(self.requests.send((user_number, request)).is_ok());
    }
}

impl Platform for Browsers {
    const NAME: &'static str = "web";
    const COMMAND_PREFIX: char = '/';
    const MAX_TEXT_LENGTH: usize = 200_000;
    const SUPPORTS_QUOTES: bool = true;

    async fn start() -> Self {
        let (port, history, (requests, receiver)) =
            (find_free_port(), Arc::<History>::default(), mpsc::unbounded_channel());
        tokio::spawn(send_requests(port, receiver));
        let polled_history = Arc::downgrade(&history);
        tokio::spawn(async move {
            while polled_history.upgrade().map(|history| history.refresh_state()).is_some() {
                tokio::time::sleep(Duration::from_millis(30)).await;
            }
        });
        Self { port, history, requests, known_users: Mutex::default() }
    }

    fn prepare_state_directory(&self, state_directory: &Path) {
        std::fs::create_dir_all(state_directory.join("history")).unwrap();
        self.history.path.set(state_directory.join("history/chat.db")).unwrap();
        let connection = self.history.connect();
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA user_version = 1").unwrap();
        connection.execute_batch(include_str!("../../crates/web/src/database/schema.sql")).unwrap();
    }

    fn state(&self) -> &SharedState {
        self.history.refresh_state();
        &self.history.state
    }

    fn get_env(&self) -> Vec<(&'static str, String)> {
        vec![("WEB_LISTEN_PORT", self.port.to_string())]
    }

    fn get_user_id(number: u32) -> String {
        format!("a{number:015}")
    }

    /// The web chat has no rooms, so a message in this one goes to the sender's conversation with this ID.
    fn get_room_id(number: u32) -> String {
        format!("b{number:015}")
    }

    fn get_direct_chat_id(number: u32) -> String {
        Self::get_user_id(number)
    }

    fn open_thread(&self, _: &str) -> String {
        generate_key()
    }

    fn send_message(&self, input: UserMessage) -> String {
        assert!(!input.forwarded, "a browser cannot forward a message");
        let (connection, key, chat) = (self.history.connect(), generate_key(), Self::get_user_id(input.from));
        let conversation = input.thread.or((input.chat != chat).then_some(input.chat)).unwrap_or_default();
        let insert = "INSERT INTO messages (chat, revision, conversation, is_inbound, dedup_key, at, text, buttons)
                      VALUES (?, 0, ?, 1, ?, 0, '[]', '[]')";
        connection.execute(insert, params![chat, conversation, key]).unwrap();
        let id = connection.last_insert_rowid();
        if let Some(file) = input.file {
            let row = params![id, file.name, (file.kind == FileKind::Photo).then_some("image/jpeg"), file.bytes];
            connection
                .execute("INSERT INTO files (message_id, name, image_type, content) VALUES (?, ?, ?, ?)", row)
                .unwrap();
        }
        let reply_to = input.reply_to.map(|id| id.parse::<i64>().unwrap());
        let draft = json!({ "key": key, "conversation": conversation, "text": input.text, "reply_to": reply_to });
        self.enqueue_request(input.from, Request::Message(draft, SystemTime::now() - input.age));
        id.to_string()
    }

    fn edit_message(&self, _: &str, _: &str, _: &str) {
        panic!("a browser cannot edit its messages");
    }

    fn add_reaction(&self, _: u32, _: &str, _: &str, _: &str) {
        panic!("a browser cannot react");
    }

    fn click_button(&self, user_number: u32, message: &BotMessage, label: &str) {
        let (_, data) = message.buttons.iter().find(|(button_label, _)| button_label == label).unwrap();
        let click = json!({ "key": generate_key(), "message_id": message.id.parse::<i64>().unwrap(), "data": data });
        self.enqueue_request(user_number, Request::Click(click));
    }
}
