//! Queries of a chat's message history.

use serde::{Deserialize, Serialize};

use crate::chat::model::address::ChatAddress;
use crate::chat::model::message::{Message, Update};
use crate::model::time::Timestamp;

#[derive(Clone, Copy, Debug)]
pub enum HistoryQuery<'a> {
    /// This many of the newest messages.
    Latest(usize),
    /// The message with this ID.
    One(&'a str),
    /// The oldest messages after this position.
    After(&'a HistoryPosition),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HistoryPosition {
    Time(Timestamp),
    Message(String),
}

#[derive(Debug, Default)]
pub struct HistoryPage {
    /// All messages, including those of the bot and of unauthorized senders.
    pub messages: Vec<Message>,
    /// Entries that could not be translated to messages. They are logged.
    pub ignored: Vec<Update>,
    /// The start of the next page, if there may be one.
    pub next: Option<HistoryPosition>,
    /// Threads that start in this page and need their own backfill.
    pub threads: Vec<ChatAddress>,
}
