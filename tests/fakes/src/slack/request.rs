//! Arguments, results and checks that the Web API methods share.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, header};
use serde_json::{Value, json};

use super::{BOT_ID, BOT_USER_ID, Backend, get_conversation_type, merge_objects};
use crate::BotMessage;

pub(super) struct Arguments(pub HashMap<String, String>);

impl Arguments {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn require(&self, name: &str) -> Result<&str, &'static str> {
        self.get(name).ok_or("invalid_arguments")
    }
}

/// The response fields, or an error code.
pub(super) type ApiResult = Result<Value, &'static str>;

pub(super) fn get_bearer_token(headers: &HeaderMap) -> Option<&str> {
    headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")
}

impl Backend {
    /// Returns the conversation ID in the argument `name`, if the bot is a member.
    pub(super) fn require_membership<'a>(&self, arguments: &'a Arguments, name: &str) -> Result<&'a str, &'static str> {
        let channel = arguments.require(name)?;
        get_conversation_type(channel).ok_or("channel_not_found")?;
        if self.lock_server().unjoined_rooms.contains(channel) { Err("not_in_channel") } else { Ok(channel) }
    }

    pub(super) fn post_as_bot(
        self: &Arc<Self>,
        channel: &str,
        fields: Value,
        arguments: &Arguments,
        rendered: BotMessage,
    ) -> String {
        let fields = merge_objects(fields, json!({ "user": BOT_USER_ID, "bot_id": BOT_ID }));
        let message = self.post_message(channel, fields, arguments.get("thread_ts"), Duration::ZERO);
        let (id, thread) = (message["ts"].as_str().unwrap().to_owned(), message["thread_ts"].as_str().map(Into::into));
        self.state.update(|state| {
            state.bot_messages.push(BotMessage { id: id.clone(), chat: channel.into(), thread, ..rendered })
        });
        id
    }
}
