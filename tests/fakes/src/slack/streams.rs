//! Streamed messages.

use std::time::Duration;

use serde_json::json;

use super::Backend;
use super::request::{ApiResult, Arguments};
use crate::Stream;

const MAX_MARKDOWN_LENGTH: usize = 12_000;

impl Backend {
    pub(super) fn start_stream(&self, arguments: &Arguments) -> ApiResult {
        let (channel, thread) = (self.require_membership(arguments, "channel")?, arguments.require("thread_ts")?);
        self.find_message(channel, thread).ok_or("invalid_thread_ts")?;
        if !channel.starts_with('D') {
            arguments.get("recipient_user_id").filter(|id| !id.is_empty()).ok_or("missing_recipient_user_id")?;
            arguments.get("recipient_team_id").ok_or("missing_recipient_team_id")?;
        }
        let id = self.generate_ts(Duration::ZERO);
        let stream = Stream {
            id: id.clone(),
            chat: channel.into(),
            thread: Some(thread.into()),
            text: String::new(),
            is_open: true,
        };
        self.state.update(|state| state.streams.push(stream));
        self.lock_server().active_streams.insert(id.clone());
        self.append_markdown(&id, arguments.get("markdown_text").unwrap_or_default())?;
        Ok(json!({ "channel": channel, "ts": id }))
    }

    pub(super) fn append_stream(&self, arguments: &Arguments) -> ApiResult {
        let text = arguments.get("markdown_text").filter(|text| !text.is_empty()).ok_or("invalid_arguments")?;
        self.append_markdown(arguments.require("ts")?, text)
    }

    pub(super) fn stop_stream(&self, arguments: &Arguments) -> ApiResult {
        let was_active = self.lock_server().active_streams.remove(arguments.require("ts")?);
        was_active.then(|| json!({})).ok_or("message_not_in_streaming_state")
    }

    pub(super) fn delete_stream(&self, arguments: &Arguments) -> ApiResult {
        let id = arguments.require("ts")?;
        self.state.update(|state| {
            let stream = state.streams.iter_mut().find(|stream| stream.id == id && stream.is_open);
            stream.ok_or("message_not_found")?.is_open = false;
            Ok(json!({}))
        })
    }

    fn append_markdown(&self, id: &str, text: &str) -> ApiResult {
        if !self.lock_server().active_streams.contains(id) {
            return Err("message_not_in_streaming_state");
        }
        self.state.update(|state| {
            let stream = state.streams.iter_mut().find(|stream| stream.id == id).unwrap();
            if stream.text.chars().count() + text.chars().count() > MAX_MARKDOWN_LENGTH {
                return Err("msg_too_long");
            }
            stream.text += text;
            if ["<!", "<@", "://"].iter().any(|markup| stream.text.contains(markup)) {
                state.violations.push(format!("the stream {:?} contains a mention or a URL to preview", stream.text));
            }
            Ok(json!({}))
        })
    }
}
