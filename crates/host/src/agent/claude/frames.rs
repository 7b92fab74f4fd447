//! Reads Claude Code's frames and translates them into agent events.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};
use sluice_types::extension::{EndReason, TurnEvent};
use sluice_types::json::replace_lone_surrogates;
use sluice_types::summary::summarize_tool_call;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::AbortHandle;

use super::connection::Connection;
use super::requests::answer_control_request;
use crate::agent::interface::AgentEvent;
use crate::limits::MAX_AGENT_FRAME_BYTES;
use crate::lines::LineReader;
use crate::transcript::print_status;

struct FrameHandler {
    connection: Arc<Connection>,
    /// The tasks that answer Claude Code's control requests, by `request_id`.
    request_tasks: HashMap<String, AbortHandle>,
}

impl Drop for FrameHandler {
    fn drop(&mut self) {
        self.request_tasks.values().for_each(AbortHandle::abort);
        self.connection.fail_pending_requests();
    }
}

/// Returns when Claude Code's stdout closes.
pub async fn serve_connection(
    connection: Arc<Connection>,
    mut outgoing: UnboundedReceiver<String>,
    mut stdin: ChildStdin,
    stdout: ChildStdout,
) {
    let write_frames = async {
        while let Some(line) = outgoing.recv().await
            && stdin.write_all(line.as_bytes()).await.is_ok()
        {}
        std::future::pending().await
    };
    let read_frames = async {
        let mut handler = FrameHandler { connection, request_tasks: HashMap::new() };
        let mut lines = LineReader::new(stdout, MAX_AGENT_FRAME_BYTES);
        while let Some(line) = lines.read_line().await {
            match line.to_str().and_then(|line| Ok(serde_json::from_str(&replace_lone_surrogates(line))?)) {
                Ok(frame) => handler.handle_frame(frame),
                Err(error) => print_status!("Ignored an invalid line from the agent: {error}"),
            }
        }
    };
    tokio::select! {
        () = write_frames => {}
        () = read_frames => {}
    }
}

impl FrameHandler {
    fn handle_frame(&mut self, mut frame: Value) {
        let reporter = &self.connection.reporter;
        let is_main_agent = frame["parent_tool_use_id"].is_null();
        match get_text(&frame["type"]) {
            "control_response" => self.connection.resolve_request(&frame["response"]),
            "control_request" => self.start_request(get_text(&frame["request_id"]).into(), frame["request"].take()),
            "control_cancel_request" => {
                self.request_tasks.remove(get_text(&frame["request_id"])).iter().for_each(AbortHandle::abort);
            }
            "stream_event" if is_main_agent && frame["event"]["delta"]["type"] == "text_delta" => {
                reporter
                    .send_turn_event(TurnEvent::TextDelta { text: get_text(&frame["event"]["delta"]["text"]).into() });
            }
            "assistant" | "user" if is_main_agent => {
                let blocks = frame["message"]["content"].as_array().into_iter().flatten();
                blocks
                    .filter_map(|block| self.translate_block(block))
                    .for_each(|event| reporter.send_turn_event(event));
            }
            "result" if frame["startup_failure_reason"].is_string() => {
                *self.connection.startup_failure.lock() = Some(frame)
            }
            "result" => self.handle_result(&frame),
            "system" => self.handle_system_frame(&frame),
            // Any other frame, such as a subagent's, still shows that the agent is not hung.
            _ => reporter.info.send_modify(|_| {}),
        }
    }

    fn start_request(&mut self, id: String, request: Value) {
        self.request_tasks.retain(|_, task| !task.is_finished());
        let (connection, request_id) = (self.connection.clone(), id.clone());
        let task = tokio::spawn(async move {
            let response = match answer_control_request(&connection, &request).await {
                Some(response) => json!({ "subtype": "success", "request_id": request_id, "response": response }),
                None => json!({ "subtype": "error", "request_id": request_id, "error": "unsupported request" }),
            };
            connection.send_frame(&json!({ "type": "control_response", "response": response }));
        });
        self.request_tasks.insert(id, task.abort_handle());
    }

    fn translate_block(&self, block: &Value) -> Option<TurnEvent> {
        match get_text(&block["type"]) {
            "tool_use" => {
                let (tool_name, input) = (get_text(&block["name"]), &block["input"]);
                let (description, path) = (get_text(&input["description"]), get_text(&input["file_path"]));
                let project_directory = &self.connection.options.project_directory;
                Some(TurnEvent::ToolStarted {
                    call_id: get_text(&block["id"]).into(),
                    tool_name: tool_name.into(),
                    summary: summarize_tool_call(tool_name, description, path.as_ref(), project_directory),
                })
            }
            "tool_result" => Some(TurnEvent::ToolFinished {
                call_id: get_text(&block["tool_use_id"]).into(),
                is_error: block["is_error"] == true,
            }),
            _ => None,
        }
    }

    fn handle_system_frame(&self, frame: &Value) {
        self.connection.reporter.info.send_modify(|info| {
            if let Some(mode) = frame["permissionMode"].as_str() {
                info.mode.current = Some(mode.into());
            }
            match get_text(&frame["subtype"]) {
                "init" => {
                    info.session_id = frame["session_id"].as_str().map(String::from).or(info.session_id.take());
                    info.model.current = frame["model"].as_str().map(String::from);
                }
                "background_tasks_changed" => info.has_background_tasks = !frame["tasks"][0].is_null(),
                _ => {}
            }
        });
    }

    fn handle_result(&self, frame: &Value) {
        let is_aborted = matches!(get_text(&frame["terminal_reason"]), "aborted_streaming" | "aborted_tools");
        let (reason, text) = match frame["is_error"] == true {
            _ if is_aborted => (EndReason::Cancelled, String::new()),
            true => (EndReason::Failed(format_error(frame)), String::new()),
            false => (EndReason::Completed, get_text(&frame["result"]).into()),
        };
        // A turn that a background task started has an `origin`, and may have absorbed the prompt.
        let absorbed_uuids = frame["user_message_uuids"].as_array().map_or(&[][..], Vec::as_slice);
        let is_answer = |uuid: &mut String| frame["origin"].is_null() || absorbed_uuids.iter().any(|it| it == uuid);
        let (reporter, prompt_uuid) =
            (&self.connection.reporter, self.connection.prompt_uuid.lock().take_if(is_answer));
        match (prompt_uuid, reason) {
            (Some(_), reason) => reporter.end_turn(reason, text),
            (None, EndReason::Failed(error)) => {
                let error = crate::redact::redact_error(&error);
                reporter.send_event(AgentEvent::Message(format!("The agent failed after a background task: {error}")));
            }
            (None, _) => reporter.send_event(AgentEvent::Message(text)),
        }
    }
}

/// Returns the error of a `result` frame. An API error is in `result`, and any other in `errors`.
pub fn format_error(frame: &Value) -> String {
    let errors = frame["errors"].as_array().into_iter().flatten().chain([&frame["result"]]);
    let errors: Vec<_> = errors.filter_map(Value::as_str).collect();
    if errors.is_empty() { get_text(&frame["subtype"]).into() } else { errors.join("; ") }
}

fn get_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::sync::{mpsc, watch};

    use super::*;
    use crate::agent::interface::{SessionOptions, SessionReporter};
    use crate::arbitrary_json::generate_object;

    const KEYS: &str = "subtype request request_id response message content event delta text name input file_path \
        is_error result errors origin user_message_uuids tasks tool_name questions";
    const WORDS: &str = "control_request control_response control_cancel_request stream_event assistant user result \
        system init tool_use tool_result text_delta can_use_tool AskUserQuestion prompt";

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn arbitrary_frames_end_a_turn_once_and_only_by_a_result(frames in prop::collection::vec(generate_object(KEYS, WORDS), 0..8)) {
            let (events, mut receiver) = mpsc::unbounded_channel();
            let options = SessionOptions { project_directory: "/p".into(), session_id: None, chat_uuid: Default::default(), channel: None };
            let (connection, _lines) = Connection::new(options, SessionReporter { events, info: watch::Sender::default() });
            *connection.prompt_uuid.lock() = Some("prompt".into());
            let has_result = frames.iter().any(|frame| frame["type"] == "result");
            let has_answer = frames.iter().any(|frame| frame["type"] == "result" && frame["origin"].is_null());
            tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
                let mut handler = FrameHandler { connection, request_tasks: HashMap::new() };
                for frame in frames {
                    handler.handle_frame(frame);
                    tokio::task::yield_now().await;
                }
            });
            let events = std::iter::from_fn(|| receiver.try_recv().ok());
            let end_count = events.filter(|event| matches!(**event, AgentEvent::Turn(TurnEvent::Ended { .. }))).count();
            prop_assert!((usize::from(has_answer)..=usize::from(has_result)).contains(&end_count));
        }
    }
}
