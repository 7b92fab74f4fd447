//! Reports one turn to its server: through the extension, or else with `reply` and the standard permission relay.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sluice_types::event::{Behavior, PERMISSION_REQUEST_METHOD, PermissionRequest};
use sluice_types::extension::{
    ApprovalResponse, EndReason, HOST_REQUEST_METHOD, HostRequest, QuestionsResponse, RequestBody, StartedResponse,
    TurnEvent,
};
use tokio::sync::oneshot;
use tokio::time::timeout;
use uuid::Uuid;

use super::context::HostContext;
use crate::limits::{MAX_ANSWER_BYTES, truncate_text};
use crate::mcp::McpClient;
use crate::redact::redact_error;
use crate::servers::{REPLY_TOOL, Server, wait_for_response};
use crate::transcript::{self, print_status};

/// The number of successive processes of a server to which the end of a turn is offered.
const MAX_REPORT_ATTEMPTS: usize = 3;
/// The letters of a `request_id`. The protocol omits `l`, which looks like `1`.
const REQUEST_ID_LETTERS: &[u8] = b"abcdefghijkmnopqrstuvwxyz";

#[derive(Clone)]
pub struct TurnReporter {
    pub context: Arc<HostContext>,
    /// The process that sent the event or the command.
    pub server: Arc<Server>,
    pub turn_id: String,
    pub session_id: String,
    pub chat_id: Option<String>,
    pub event_id: Option<String>,
}

/// Withdraws a request from the chat when the agent no longer waits for it.
struct CancelOnDrop(McpClient, u64);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel_request(self.1);
    }
}

impl TurnReporter {
    fn encode_request(&self, body: RequestBody) -> Value {
        let Self { turn_id, session_id, chat_id, event_id, .. } = self.clone();
        json!(HostRequest { turn_id, session_id, chat_id, event_id, body })
    }

    /// It is never retried: if the server's process has exited, the next one sends the event again.
    pub async fn report_start(&self) -> Result<StartedResponse> {
        if !self.server.has_extension {
            return Ok(StartedResponse::default());
        }
        let params = self.encode_request(RequestBody::Event(TurnEvent::Started));
        let response = wait_for_response(self.server.client.request(HOST_REQUEST_METHOD, params)).await?;
        serde_json::from_value(response).context("the server's response to `started` is invalid")
    }

    pub fn report_text(&self, text: String) {
        if !text.is_empty() {
            self.report_progress(TurnEvent::TextDelta { text });
        }
    }

    pub fn report_progress(&self, event: TurnEvent) {
        if self.server.has_extension
            && self.context.servers.policy.check_tool_call(&self.server.name, REPLY_TOOL).is_ok()
        {
            self.server.client.notify(HOST_REQUEST_METHOD, self.encode_request(RequestBody::Event(event)));
        }
    }

    pub async fn report_end(&self, mut reason: EndReason, mut text: String) {
        truncate_text(&mut text, MAX_ANSWER_BYTES);
        transcript::print_quoted(&text);
        let notice = match &mut reason {
            EndReason::Completed => None,
            EndReason::Cancelled => Some(("The turn was stopped", None)),
            EndReason::Failed(error) => Some(("The agent failed", Some(error))),
            EndReason::Interrupted(error) => Some(("The turn was interrupted", Some(error))),
            EndReason::NotStarted(error) => {
                Some(("The message stays queued, because no agent could start", Some(error)))
            }
        };
        let notice = notice.map(|(summary, error)| {
            let Some(error) = error else { return format!("{summary}.") };
            *error = redact_error(error);
            format!("{summary}: {}.", error.trim_end_matches('.'))
        });
        notice.iter().for_each(|notice| transcript::print_line(notice));
        let has_answer = !text.is_empty();
        let result = match self.server.has_extension {
            true => self.send_end(reason, text).await,
            false => self.send_reply([text, notice.clone().unwrap_or_default()].join("\n\n").trim_matches('\n')).await,
        };
        match result {
            Err(error) => print_status!("No reply was sent: {error:#}"),
            Ok(()) if has_answer => print_status!("Replied through '{}'", self.server.name),
            Ok(()) if notice.is_none() => print_status!("No reply was sent: the answer is empty"),
            Ok(()) => {}
        }
    }

    /// Sends `text`, which answers no event, as a turn of its own.
    pub async fn send_message(&self, text: String) {
        if text.trim().is_empty() {
            return;
        }
        let server =
            self.context.servers.wait_for_server(&self.server.name).await.unwrap_or_else(|_| self.server.clone());
        let reporter = Self { server, turn_id: Uuid::new_v4().to_string(), event_id: None, ..self.clone() };
        // If the server fails, the end of the turn reports it.
        let _ = reporter.report_start().await;
        reporter.report_end(EndReason::Completed, text).await;
    }

    async fn send_end(&self, reason: EndReason, mut text: String) -> Result<()> {
        let (servers, name) = (&self.context.servers, &self.server.name);
        let permission = servers.policy.check_tool_call(name, REPLY_TOOL);
        if permission.is_err() {
            text.clear();
        }
        let params = self.encode_request(RequestBody::Event(TurnEvent::Ended { reason, text }));
        for attempt in 1.. {
            let client = servers.wait_for_server(name).await?.client.clone();
            match wait_for_response(client.request(HOST_REQUEST_METHOD, params.clone())).await {
                Ok(_) => break,
                Err(error) => ensure!(client.is_closed() && attempt < MAX_REPORT_ATTEMPTS, error),
            }
        }
        Ok(permission?)
    }

    async fn send_reply(&self, text: &str) -> Result<()> {
        if !text.is_empty() {
            let chat_id = self.context.servers.check_reply(&self.server, self.chat_id.as_deref())?;
            self.context
                .servers
                .call_tool(&self.server.name, REPLY_TOOL, json!({ "chat_id": chat_id, "text": text }))
                .await?;
        }
        Ok(())
    }

    /// Returns the response to an approval, questions or a plan. Any failure is a denial, and the chat is told.
    pub async fn request_decision(&self, body: RequestBody) -> Value {
        let is_question = matches!(body, RequestBody::Questions(_));
        let result = async {
            let server = self.context.servers.wait_for_server(&self.server.name).await?;
            if !server.has_extension {
                return self.relay_permission(&server, body).await;
            }
            let (id, response) = server.client.start_request(HOST_REQUEST_METHOD, self.encode_request(body));
            let _guard = CancelOnDrop(server.client.clone(), id);
            response.await
        };
        match result.await {
            Ok(response) => response,
            Err(_) if is_question => json!(QuestionsResponse { answers: None }),
            Err(error) => {
                let reason = format!("A permission request was denied: {}.", redact_error(&format!("{error:#}")));
                self.send_message(reason.clone()).await;
                json!(ApprovalResponse { is_allowed: false, grants_rule: false, reason: Some(reason) })
            }
        }
    }

    async fn relay_permission(&self, server: &Server, body: RequestBody) -> Result<Value> {
        let (tool_name, description, input) = match body {
            RequestBody::Approval(request) => (request.tool_name, request.description, request.input),
            RequestBody::Plan(plan) => ("ExitPlanMode".into(), "Approve the plan".into(), json!({ "plan": plan })),
            RequestBody::Questions(_) | RequestBody::Event(_) => return Ok(json!(QuestionsResponse { answers: None })),
        };
        ensure!(server.relays_permissions, "{tool_name} needs approval, and this channel cannot ask for it");
        let to_letter = |byte: &u8| char::from(REQUEST_ID_LETTERS[usize::from(*byte) % REQUEST_ID_LETTERS.len()]);
        let request_id: String = Uuid::new_v4().as_bytes()[..5].iter().map(to_letter).collect();
        let (sender, verdict) = oneshot::channel();
        server.pending_verdicts.lock().retain(|_, sender| !sender.is_closed());
        server.pending_verdicts.lock().insert(request_id.clone(), sender);
        let request = PermissionRequest { request_id, tool_name, description, input_preview: input.to_string() };
        server.client.notify(PERMISSION_REQUEST_METHOD, json!(request));
        let verdict = timeout(self.context.approval_timeout, verdict).await.ok().and_then(Result::ok);
        let time_limit = humantime::format_duration(self.context.approval_timeout);
        ensure!(verdict.is_some(), "nobody approved {} within {time_limit}", request.tool_name);
        Ok(json!(ApprovalResponse { is_allowed: verdict == Some(Behavior::Allow), grants_rule: false, reason: None }))
    }
}
