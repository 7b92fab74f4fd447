//! Handles the requests of `sluice-host`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use sluice_core::model::time::format_duration;
use sluice_core::relay::ChatRelay;
use sluice_types::extension::{
    ApprovalRequest, ApprovalResponse, EndReason, HostRequest, QuestionsResponse, RequestBody, TurnEvent,
};

use super::destination::{Destination, DestinationResolver};
use crate::auth::credentials::DEFAULT_SENDER;
use crate::auth::senders::SENDER_CHAT_PREFIX;
use crate::http::{approval, event_stream};

pub struct HostRequestHandler {
    pub destinations: DestinationResolver,
    pub relay: Arc<ChatRelay>,
    /// `--enable-reply`. Without it, only the answers for a sender with `--reply-to` are published.
    pub is_reply_enabled: bool,
    pub answer_timeout: Duration,
}

impl HostRequestHandler {
    pub async fn handle_request(&self, request: HostRequest) -> Result<Value> {
        let destination = match (&request.body, &request.chat_id) {
            (RequestBody::Event(TurnEvent::TextDelta { .. }), _) | (_, None) => None,
            (_, Some(chat_id)) => self.destinations.resolve_chat(chat_id, request.event_id.as_deref()).await?,
        };
        match &request.body {
            RequestBody::Approval(approval) => self.request_approval(&request, approval.clone(), destination).await,
            RequestBody::Plan(plan) => {
                let (tool_name, description) = ("ExitPlanMode".into(), "Carry out this plan".into());
                let approval =
                    ApprovalRequest { tool_name, description, input: plan.clone().into(), offered_rule: None };
                self.request_approval(&request, approval, destination).await
            }
            RequestBody::Questions(_) => {
                let response = self.forward_request(destination, &request).await;
                Ok(response.and_then(Result::ok).unwrap_or_else(|| json!(QuestionsResponse { answers: None })))
            }
            RequestBody::Event(event) => {
                if let Some(text) = format_answer(event).filter(|_| self.is_reply_enabled || destination.is_some()) {
                    // If only the server exited, the agent still finishes the turn that was reported as interrupted.
                    let is_interrupted = matches!(event, TurnEvent::Ended { reason: EndReason::Interrupted(_), .. });
                    let dedup_key =
                        format!("{} {}", if is_interrupted { "interruption" } else { "turn" }, request.turn_id);
                    self.publish_text(&request, "reply", &text, Some(dedup_key)).await?;
                }
                self.forward_request(destination, &request).await.unwrap_or_else(|| Ok(json!({})))
            }
        }
    }

    async fn forward_request(&self, destination: Option<Destination>, request: &HostRequest) -> Option<Result<Value>> {
        let Destination { target, origin } = destination?;
        let result = self.relay.forward_request(&target, &origin, request.clone()).await;
        Some(result.inspect_err(|error| tracing::warn!("Failed to relay a request to {target}: {error:#}")))
    }

    /// Asks the sender's chat and the approvers on `/events` concurrently. The first verdict applies.
    async fn request_approval(
        &self,
        request: &HostRequest,
        approval: ApprovalRequest,
        destination: Option<Destination>,
    ) -> Result<Value> {
        let tool_name = approval.tool_name.clone();
        let chat_response = self.forward_request(destination, request);
        let cause = if self.destinations.senders.has_approver() {
            tokio::select! {
                Some(Ok(response)) = chat_response => return Ok(response),
                response = approval::request_verdict(&self.destinations.context, approval) => return Ok(json!(response?)),
                () = tokio::time::sleep(self.answer_timeout) => {
                    format!("no approver answered within {}", format_duration(self.answer_timeout))
                }
            }
        } else {
            match chat_response.await {
                Some(Ok(response)) => return Ok(response),
                Some(Err(_)) => "the prompt could not be sent to the --reply-to chat".into(),
                None => "no webhook sender is an approver, and this event's sender has no --reply-to".into(),
            }
        };
        let reason = format!("{tool_name} was denied: {cause}.");
        tracing::warn!("{reason}");
        if self.is_reply_enabled {
            self.publish_text(request, "notice", &reason, None).await?;
        }
        Ok(json!(ApprovalResponse { is_allowed: false, grants_rule: false, reason: Some(reason) }))
    }

    async fn publish_text(
        &self,
        request: &HostRequest,
        kind: &'static str,
        text: &str,
        dedup_key: Option<String>,
    ) -> Result<()> {
        let chat_id = request.chat_id.clone().unwrap_or_else(|| format!("{SENDER_CHAT_PREFIX}{DEFAULT_SENDER}"));
        Ok(event_stream::publish_text(&self.destinations.context, kind, &chat_id, text, dedup_key).await?)
    }
}

/// Returns the text for `/events` if `event` ends a turn that ran.
fn format_answer(event: &TurnEvent) -> Option<String> {
    let TurnEvent::Ended { reason, text } = event else { return None };
    let notice = match reason {
        EndReason::Completed => String::new(),
        EndReason::Cancelled => "The turn was stopped.".into(),
        EndReason::Failed(error) => format!("The turn failed: {error}"),
        EndReason::Interrupted(cause) => format!("The turn was interrupted: {cause}"),
        EndReason::NotStarted(_) => return None,
    };
    let parts: Vec<_> =
        [text, &notice].into_iter().map(String::as_str).filter(|part| !part.trim().is_empty()).collect();
    (!parts.is_empty()).then(|| parts.join("\n\n"))
}
