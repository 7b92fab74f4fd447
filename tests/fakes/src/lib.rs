//! Loopback fakes of the chat platforms. Each enforces its platform's documented rules and is independent of Sluice.
//!
//! [`Platform`] simulates user actions. [`SharedState`] records the bot's actions and injects failures.
#![allow(clippy::unwrap_used)]

pub mod agent;
pub mod discord;
pub mod json;
pub mod slack;
mod state;
pub mod telegram;

use std::path::Path;
use std::time::Duration;

pub use state::{BotMessage, FakeState, InjectedFailure, Reaction, RequestKind, SharedState, Stream};

/// A substring of every fake credential, so that tests can search for leaks.
pub const SECRET_MARKER: &str = "MarkerSecret";

pub trait Platform: Sized + Send + Sync + 'static {
    const NAME: &'static str;
    /// The command prefix that the platform's clients pass through to a bot.
    const COMMAND_PREFIX: char;
    /// The maximum number of visible characters in one message.
    const MAX_TEXT_LENGTH: usize;
    /// Whether a reply can quote one message. If not, `reply_to` posts in that message's thread.
    const SUPPORTS_QUOTES: bool;

    fn start() -> impl Future<Output = Self>;
    fn state(&self) -> &SharedState;
    /// Returns the credential variables, followed by the API URL variable.
    fn get_env(&self) -> Vec<(&'static str, String)>;

    /// Users 900 to 999 are bots.
    fn get_user_id(number: u32) -> String;
    /// The bot is a member of every room.
    fn get_room_id(number: u32) -> String;
    /// Returns the ID of the direct chat between user `number` and the bot.
    fn get_direct_chat_id(number: u32) -> String;
    /// Creates a topic or thread in `room`, and returns its ID.
    fn open_thread(&self, room: &str) -> String;

    /// Creates a thread whose first message is `message`, and returns its ID.
    fn open_thread_under(&self, _room: &str, message: &str) -> String {
        message.into()
    }

    /// Writes the files that the platform's binary needs in its state directory.
    fn prepare_state_directory(&self, _: &Path) {}

    /// Prevents the replay of missed events, on a platform that supports resuming.
    fn expire_sessions(&self) {}

    /// Returns the message ID.
    fn send_message(&self, input: UserMessage) -> String;
    /// Runs a command from the platform's own command menu.
    fn send_native_command(&self, user_number: u32, chat: &str, name: &str, arguments: &str) {
        let text = format!("/{name} {arguments}").trim_end().to_owned();
        self.send_message(UserMessage { from: user_number, chat: chat.into(), text, ..UserMessage::default() });
    }
    fn edit_message(&self, chat: &str, message: &str, text: &str);
    fn add_reaction(&self, user_number: u32, chat: &str, message: &str, emoji: &str);
    /// Clicks the button `label` of this snapshot of `message`, even if an edit has removed it.
    fn click_button(&self, user_number: u32, message: &BotMessage, label: &str);
}

/// A message from a user.
#[derive(Clone, Default)]
pub struct UserMessage {
    pub from: u32,
    /// The ID of a direct chat or a room.
    pub chat: String,
    pub thread: Option<String>,
    pub text: String,
    /// Whether the text starts with a mention of the bot.
    pub mention: bool,
    /// The number of a user whom the text mentions, after any mention of the bot.
    pub mentioned_user: Option<u32>,
    pub reply_to: Option<String>,
    /// Whether the message is forwarded from an unpaired user.
    pub forwarded: bool,
    pub file: Option<File>,
    /// The amount by which the timestamp is backdated.
    pub age: Duration,
}

#[derive(Clone)]
pub struct File {
    pub kind: FileKind,
    pub name: String,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileKind {
    Photo,
    Voice,
    Document,
}

impl UserMessage {
    pub fn direct<P: Platform>(from: u32, text: &str) -> Self {
        Self { from, chat: P::get_direct_chat_id(from), text: text.into(), ..Self::default() }
    }

    /// Creates a room message that mentions the bot.
    pub fn in_room<P: Platform>(room: u32, from: u32, text: &str) -> Self {
        Self { from, chat: P::get_room_id(room), text: text.into(), mention: true, ..Self::default() }
    }
}

pub fn is_bot(user_number: u32) -> bool {
    (900..1000).contains(&user_number)
}
