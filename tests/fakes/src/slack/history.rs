//! Message history. A conversation is listed newest first, without thread replies. A thread is listed oldest first.

use serde_json::{Value, json};

use super::Backend;
use super::request::{ApiResult, Arguments};

impl Backend {
    pub(super) fn get_history(&self, arguments: &Arguments) -> ApiResult {
        let is_in_room = |message: &Value| {
            message["thread_ts"].is_null()
                || message["thread_ts"] == message["ts"]
                || message["subtype"] == "thread_broadcast"
        };
        let messages = self.list_in_range(arguments)?.into_iter().rev().filter(is_in_room);
        self.paginate(None, messages.collect(), arguments)
    }

    pub(super) fn get_replies(&self, arguments: &Arguments) -> ApiResult {
        let (messages, ts) = (self.list_in_range(arguments)?, arguments.require("ts")?);
        let root = self.find_message(arguments.require("channel")?, ts).ok_or("thread_not_found")?;
        let replies = messages.into_iter().filter(|message| message["thread_ts"] == ts && message["ts"] != ts);
        self.paginate(Some(root), replies.collect(), arguments)
    }

    fn list_in_range(&self, arguments: &Arguments) -> Result<Vec<Value>, &'static str> {
        let (channel, inclusive) =
            (self.require_membership(arguments, "channel")?, arguments.get("inclusive") == Some("true"));
        let is_before = |a: &str, b: &str| (a.len(), a) < (b.len(), b) || (inclusive && a == b);
        let is_in_range = |ts: &str| {
            arguments.get("oldest").is_none_or(|oldest| is_before(oldest, ts))
                && arguments.get("latest").is_none_or(|latest| is_before(ts, latest))
        };
        let server = self.lock_server();
        Ok(server
            .messages
            .get(channel)
            .into_iter()
            .flatten()
            .filter(|(ts, _)| is_in_range(ts))
            .map(|(_, message)| message.clone())
            .collect())
    }

    fn paginate(&self, root: Option<Value>, messages: Vec<Value>, arguments: &Arguments) -> ApiResult {
        let limit = arguments.get("limit").map_or(Ok(100), str::parse).ok().filter(|limit| (1..1000).contains(limit));
        let size = limit.ok_or("invalid_limit")?.min(self.lock_server().page_size);
        let format_cursor = |message: &Value| format!("next_ts:{}", message["ts"].as_str().unwrap());
        let start =
            arguments.get("cursor").map(|cursor| messages.iter().position(|message| format_cursor(message) == cursor));
        let remaining = &messages[start.unwrap_or(Some(0)).ok_or("invalid_cursor")?..];
        let (page, next): (Vec<_>, _) =
            (root.iter().chain(remaining.iter().take(size)).collect(), remaining.get(size).map(format_cursor));
        Ok(
            json!({ "messages": page, "has_more": next.is_some(), "response_metadata": { "next_cursor": next.unwrap_or_default() } }),
        )
    }
}
