//! Drafts, and the rate limit that they share with edits.

use serde_json::Value;

use super::Backend;
use super::api::{Error, make_rate_limit_error, parse_integer, require};
use crate::Stream;

/// Telegram publishes no exact limits. These are the commonly observed ones, per minute.
const DIRECT_CHAT_LIMIT: usize = 60;
const ROOM_LIMIT: usize = 20;

impl Backend {
    pub(super) fn check_edit_rate(&self, chat: i64) -> Result<(), Error> {
        let limit = if chat < 0 { ROOM_LIMIT } else { DIRECT_CHAT_LIMIT };
        self.state.check_rate_limit(chat.to_string(), limit).map_or(Ok(()), |delay| Err(make_rate_limit_error(delay)))
    }

    pub(super) fn send_draft(&self, params: &Value) -> Result<Value, Error> {
        let (chat, id) = (self.parse_chat_id(params)?, parse_integer(&params["draft_id"]).unwrap_or(0));
        require(chat > 0, "TEXTDRAFT_PEER_INVALID")?;
        require(id != 0, "RANDOM_ID_INVALID")?;
        let text = if params["text"] == "" { String::new() } else { self.parse_content(params)?.text };
        self.check_edit_rate(chat)?;
        let thread = parse_integer(&params["message_thread_id"]).map(|id| id.to_string());
        let draft = Stream { id: id.to_string(), chat: chat.to_string(), thread, text, is_open: true };
        self.state.update(|state| {
            state.streams.retain(|stream| (&stream.chat, &stream.id) != (&draft.chat, &draft.id));
            state.streams.push(draft);
        });
        Ok(true.into())
    }
}
