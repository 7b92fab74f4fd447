//! Stops an endless exchange between the session and an allowed bot.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

use crate::chat::model::message::{Message, UserKind};
use crate::model::time::Timestamp;

/// After this many consecutive bot messages in a chat, bots are rejected until a human writes or `COOLDOWN` passes.
const MAX_CONSECUTIVE_MESSAGES: u32 = 20;
const COOLDOWN: Duration = Duration::from_secs(600);

/// For each chat, the number of consecutive bot messages and the time of the last one.
#[derive(Default)]
pub struct BotLoopGuard(Mutex<HashMap<String, (u32, Timestamp)>>);

impl BotLoopGuard {
    /// Counts `message`, and returns whether it is within the limit.
    pub fn try_accept(&self, message: &Message) -> bool {
        let (mut chats, is_bot) = (self.0.lock(), message.from.kind == UserKind::Bot);
        chats.retain(|chat, (_, last_time)| {
            message.at.duration_since(*last_time) < COOLDOWN && (is_bot || *chat != message.address.chat)
        });
        if !is_bot {
            return true;
        }
        let (count, last_time) = chats.entry(message.address.chat.clone()).or_insert((0, message.at));
        if *count == MAX_CONSECUTIVE_MESSAGES {
            return false;
        }
        (*count, *last_time) = (*count + 1, message.at);
        true
    }
}
