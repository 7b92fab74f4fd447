//! The permission relay: a prompt is published on the approvers' `/events`, and one of them posts `yes ID` or `no ID`.

use anyhow::Result;
use axum::response::Response;
use serde_json::json;
use sluice_core::Context;
use sluice_core::model::ids::PromptId;
use sluice_core::model::permission::{Behavior, PermissionRequest, Verdict};
use sluice_core::model::time::Timestamp;
use sluice_core::model::typed_verdict::TypedVerdict;
use sluice_core::store::audit::{AuditKind, AuditRecord};
use sluice_core::store::{QueueStore, error};
use sluice_core::sys::random;
use sluice_types::extension::{ApprovalRequest, ApprovalResponse};

use crate::auth::senders::Sender;
use crate::message::Message;
use crate::rejection::{Rejection, make_json_response};

/// The name of a prompt's server-sent event.
pub const PROMPT_EVENT_NAME: &str = "permission_request";

pub async fn publish_prompt(context: &Context, request: &PermissionRequest) -> error::Result<()> {
    let PermissionRequest { request_id, tool_name, description, input_preview } = request;
    let data = json!({
        "request_id": request_id,
        "tool_name": tool_name,
        "description": description,
        "input_preview": input_preview,
        "text": format!("Allow {tool_name}? Answer `yes {request_id}` or `no {request_id}`."),
        "ts": Timestamp::now().to_string(),
    });
    context
        .store
        .published_events()
        .publish_event(context.limits, None, PROMPT_EVENT_NAME, data.to_string(), None)
        .await
}

/// Expires an unanswered prompt when dropped.
struct PromptGuard(QueueStore, PromptId);

impl Drop for PromptGuard {
    fn drop(&mut self) {
        let (store, prompt_id) = (self.0.clone(), self.1);
        tokio::spawn(async move { store.prompts().expire_prompts(Some(prompt_id)).await });
    }
}

/// Five letters, like Claude Code's IDs, so that one approver script works with both hosts.
fn generate_request_id() -> String {
    random::generate_bytes::<5>().iter().map(|byte| char::from(b'a' + byte % 26)).collect()
}

/// Publishes a prompt for `approval`, and waits for its verdict. Dropping the future closes the prompt.
pub async fn request_verdict(context: &Context, approval: ApprovalRequest) -> Result<ApprovalResponse> {
    let ApprovalRequest { tool_name, description, input, .. } = approval;
    let input_preview = input.as_str().map_or_else(|| input.to_string(), str::to_owned);
    let (prompts, mut changes) = (context.store.prompts(), context.store.subscribe_to_changes());
    let (prompt_id, request_id) = prompts.open_approval(generate_request_id, String::new()).await?;
    let _guard = PromptGuard(context.store.clone(), prompt_id);
    publish_prompt(context, &PermissionRequest { request_id, tool_name, description, input_preview }).await?;
    loop {
        if let Some(answer) = prompts.get_answer(prompt_id).await? {
            let is_allowed = serde_json::from_str::<Behavior>(&answer)? == Behavior::Allow;
            return Ok(ApprovalResponse { is_allowed, grants_rule: false, reason: None });
        }
        changes.changed().await;
    }
}

/// Parses `yes ID` or `no ID`. The host chooses the ID, so it may be any word.
fn parse_verdict(text: &str) -> Option<(Behavior, String)> {
    let mut words = text.split_whitespace();
    let (behavior, id) = (TypedVerdict::parse(words.next()?)?.behavior, words.next()?.trim_end_matches(['.', '!']));
    words.next().is_none().then(|| (behavior, id.to_ascii_lowercase()))
}

/// Returns the response if `message` is a verdict on an open prompt, and `None` if it is an ordinary message.
pub async fn record_verdict(
    context: &Context,
    sender: &Sender,
    message: &Message,
) -> Result<Option<Response>, Rejection> {
    let Some((behavior, request_id)) = parse_verdict(&message.text).filter(|_| !message.is_passthrough) else {
        return Ok(None);
    };
    let verdict = Verdict { request_id: request_id.clone(), behavior };
    let result = context.store.prompts().record_verdict(verdict, sender.name().to_owned(), None).await;
    if !result.map_err(|_| Rejection::storage_failure())? {
        return Ok(None);
    }
    let detail =
        format!("{} permission request {request_id}", if behavior == Behavior::Allow { "Allowed" } else { "Denied" });
    let record = AuditRecord { kind: AuditKind::Verdict, actor: sender.name().to_owned(), chat: None, detail };
    if let Err(error) = context.store.audit().record(record).await {
        tracing::warn!("Failed to record a verdict in the audit log: {error}");
    }
    Ok(Some(make_json_response(json!({ "ok": true, "request_id": request_id, "behavior": behavior }).to_string())))
}
