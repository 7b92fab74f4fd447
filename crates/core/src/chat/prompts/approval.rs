//! The session's side of a permission prompt: applies a grant, or asks the approvers.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use sluice_types::extension::{ApprovalRequest, ApprovalResponse};
use sluice_types::text::sanitize_line;
use tokio::time::Instant;

use crate::chat::model::address::{ChatAddress, ChatScope};
use crate::chat::outbound::message::Recipient;
use crate::chat::outbound::origin::is_relayed;
use crate::chat::prompts::context::PromptContext;
use crate::chat::prompts::permission::{PermissionDetail, ToolRequest};
use crate::chat::prompts::preview::Fields;
use crate::chat::prompts::request::{MAX_PROMPT_BYTES, PromptContent, PromptSender};
use crate::model::ids::{OutboxId, PromptId};
use crate::model::permission::{Behavior, PROMPT_TTL, PermissionRequest};
use crate::model::time::format_duration;
use crate::model::typed_verdict::is_valid_request_id;
use crate::store::audit::{AuditKind, AuditRecord};
use crate::store::prompts::PromptResponse;
use crate::sys::random;

/// The actor of an audit record for a decision that no person made.
const SYSTEM_ACTOR: &str = "sluice";
/// Omits `l`, as Claude Code's request IDs do.
const REQUEST_ID_ALPHABET: &[u8] = b"abcdefghijkmnopqrstuvwxyz";

impl PromptSender {
    /// Handles a request of the standard permission relay, which is already stored as `prompt_id`. The verdict
    /// reaches the host through the store.
    pub async fn request_permission(
        &self,
        prompt_id: PromptId,
        request: PermissionRequest,
        context: &PromptContext,
    ) -> Result<()> {
        let PermissionRequest { request_id, tool_name, description, input_preview } = request;
        ensure!(
            is_valid_request_id(&request_id),
            "invalid request_id {request_id:?}: expected 1 to 24 ASCII letters or digits"
        );
        let input = decode_preview(input_preview);
        let request = ToolRequest { tool_name, description, input, is_preview: true, offered_rule: None };
        let detail = PermissionDetail { uses_standard_relay: true, ..request.make_detail(context) };
        let prompts = self.store.prompts();
        if let Some(record) = self.find_grant(&detail).await? {
            let (answer, answerer) = (serde_json::to_string(&Behavior::Allow)?, record.actor.clone());
            let response = PromptResponse { answer, answerer, audit_record: Some(record), ..Default::default() };
            return Ok(prompts.record_answer(prompt_id, response).await.map(drop)?);
        }
        prompts.set_detail(prompt_id, serde_json::to_string(&detail)?).await?;
        let result = self.send_permission_prompt(prompt_id, &request_id, &request, &detail, context).await;
        if let Err(error) = &result {
            let notice = format!("The session waits for an approval in its terminal: {error:#}.");
            self.sender.send_session_notice(context.chat.clone(), &notice);
        }
        result.map(drop)
    }

    /// Waits for a verdict. If none is possible or none arrives within `timeout`, denies the call and notifies the
    /// turn's chat, or fails if the input is a preview.
    pub async fn request_approval(
        &self,
        request: ApprovalRequest,
        context: &PromptContext,
        timeout: Duration,
    ) -> Result<ApprovalResponse> {
        let ApprovalRequest { tool_name, description, input, offered_rule } = request;
        // A relayed request of the standard permission relay has only the host's preview.
        let (input, is_preview) = match input {
            Value::String(preview) => (decode_preview(preview), true),
            input => (input.to_string(), false),
        };
        let request = ToolRequest { tool_name, description, input, is_preview, offered_rule };
        let timeout = if is_preview { PROMPT_TTL } else { timeout.min(PROMPT_TTL) };
        let detail = request.make_detail(context);
        let cause = match self.obtain_verdict(&request, &detail, context, Instant::now() + timeout).await {
            Ok(Some(response)) => return Ok(response),
            Ok(None) => format!("no approver answered within {}", format_duration(timeout)),
            Err(error) => format!("{error:#}"),
        };
        // Such a prompt is also open in a terminal, where it may have been answered.
        ensure!(!is_preview, "{cause}");
        let notice = format!("The call to {} was denied: {cause}.", sanitize_line(&request.tool_name, 80));
        self.sender.send_session_notice(context.chat.clone(), &notice);
        let record = make_audit_record(SYSTEM_ACTOR, &format!("Denied ({cause})"), &detail);
        self.store.audit().record(record).await?;
        Ok(ApprovalResponse { is_allowed: false, grants_rule: false, reason: Some(notice) })
    }

    async fn obtain_verdict(
        &self,
        request: &ToolRequest,
        detail: &PermissionDetail,
        context: &PromptContext,
        deadline: Instant,
    ) -> Result<Option<ApprovalResponse>> {
        if let Some(record) = self.find_grant(detail).await? {
            self.store.audit().record(record).await?;
            return Ok(Some(ApprovalResponse { is_allowed: true, grants_rule: false, reason: None }));
        }
        let detail_json = serde_json::to_string(detail)?;
        let (prompt_id, request_id) = self.store.prompts().open_approval(generate_request_id, detail_json).await?;
        let send = self.send_permission_prompt(prompt_id, &request_id, request, detail, context);
        let Some(answer) = self.wait_for_answer(prompt_id, Box::pin(send), deadline).await? else { return Ok(None) };
        let is_allowed = serde_json::from_str::<Behavior>(&answer.answer)? == Behavior::Allow;
        let has_rule = detail.offer.as_ref().is_some_and(|offer| offer.rule.is_some());
        let grants_rule = is_allowed && has_rule && self.find_grant(detail).await?.is_some();
        Ok(Some(ApprovalResponse { is_allowed, grants_rule, reason: answer.reason }))
    }

    /// Returns the audit record of a grant that covers the call. A grant lapses when its author stops being an approver.
    async fn find_grant(&self, detail: &PermissionDetail) -> Result<Option<AuditRecord>> {
        let Some(offer) = &detail.offer else { return Ok(None) };
        let (grants, access) = (self.store.grants().find_grants(offer.key.clone()).await?, self.access.get_rules()?);
        Ok(grants.into_iter().find(|grant| access.is_approver(&grant.approver_id)).map(|grant| {
            let decision = format!("Allowed by grant {} of {}", grant.id, grant.approver_name);
            make_audit_record(&grant.approver_id, &decision, detail)
        }))
    }

    async fn send_permission_prompt(
        &self,
        prompt_id: PromptId,
        request_id: &str,
        request: &ToolRequest,
        detail: &PermissionDetail,
        context: &PromptContext,
    ) -> Result<Vec<OutboxId>> {
        let text = request.format_prompt(request_id, &self.describe_requester(context).await?, detail);
        ensure!(text.text.len() <= MAX_PROMPT_BYTES, "its input is over {MAX_PROMPT_BYTES} bytes, too long to review");
        let buttons = detail.make_buttons(prompt_id, request_id);
        let content = PromptContent { prompt_id, text, buttons, turn_chat: context.chat.as_ref() };
        let mut outbox_ids = self.enqueue_prompt(self.list_approvers()?, &content).await?;
        let Some(address) = &context.chat else { return Ok(outbox_ids) };
        match self.find_chat_scope(address).await {
            Some(ChatScope::Direct(user_id)) if self.access.get_rules()?.is_approver(&user_id) => {}
            // The user chose this room for the alert's prompts.
            Some(ChatScope::Room(_)) if is_relayed(address) => {
                outbox_ids.extend(self.enqueue_prompt(vec![Recipient::Chat(address.clone())], &content).await?);
            }
            _ => {
                let tool_name = sanitize_line(&request.tool_name, 80);
                let notice = format!("An approval is pending for {tool_name}. The approvers have been asked.");
                self.sender.send_session_notice([address.clone()], &notice);
            }
        }
        Ok(outbox_ids)
    }

    /// The outbox adds the heading of a relayed request, whose session is not in this store.
    async fn describe_requester(&self, context: &PromptContext) -> Result<String> {
        if context.chat.as_ref().is_some_and(is_relayed) {
            return Ok(String::new());
        }
        let session_name = self.store.prompts().get_session_name().await?;
        let session = session_name.map(|name| format!("Session {}. ", sanitize_line(&name, 80))).unwrap_or_default();
        let origin = match &context.chat {
            Some(address) => self.describe_turn_origin(address, context).await?,
            None => String::new(),
        };
        Ok(format!("{session}{origin}").trim_end().into())
    }

    async fn describe_turn_origin(&self, address: &ChatAddress, context: &PromptContext) -> Result<String> {
        let event = self.store.received_messages().find_delivered(address.to_string(), context.event_id).await?;
        let Some(event) = event else { return Ok(format!("Started in chat {address}.")) };
        let (name, sender_id) = (event.meta.get("user").unwrap_or_default(), &event.origin.sender);
        let chat = event.origin.room.as_ref().map_or("their direct chat".into(), |room_id| format!("room {room_id}"));
        Ok(format!("Started by {name} (id {sender_id}) in {chat}."))
    }
}

/// CodeBuddy Code encodes the input twice. The decoded text is kept verbatim, so duplicate keys and omission markers
/// remain. A preview that was truncated at either level is not decoded, and gets no grant.
fn decode_preview(preview: String) -> String {
    serde_json::from_str::<String>(&preview).ok().filter(|json| Fields::parse(json).is_some()).unwrap_or(preview)
}

pub(super) fn make_audit_record(actor: &str, decision: &str, detail: &PermissionDetail) -> AuditRecord {
    AuditRecord {
        kind: AuditKind::Verdict,
        actor: actor.into(),
        chat: detail.chat_id.clone(),
        detail: format!("{decision}: {}", detail.summary),
    }
}

fn generate_request_id() -> String {
    let get_letter = |byte: &u8| char::from(REQUEST_ID_ALPHABET[usize::from(*byte) % REQUEST_ID_ALPHABET.len()]);
    random::generate_bytes::<5>().iter().map(get_letter).collect()
}
