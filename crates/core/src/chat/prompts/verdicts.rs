//! The receiver's side of a permission prompt: stores an approver's verdict, with its grant and its audit record.

use sluice_types::text::sanitize_line;

use crate::chat::access::rules::Access;
use crate::chat::model::button::{ClickOutcome, UNKNOWN_BUTTON};
use crate::chat::model::error::AdapterError;
use crate::chat::model::message::{Message, User};
use crate::chat::prompts::approval::make_audit_record;
use crate::chat::prompts::permission::PermissionDetail;
use crate::chat::prompts::response::is_reply_to_prompt;
use crate::model::ids::{ProcessId, PromptId};
use crate::model::permission::Behavior;
use crate::model::typed_verdict::TypedVerdict;
use crate::store::QueueStore;
use crate::store::grants::NewGrant;
use crate::store::prompts::{OpenPrompt, PromptResponse};

const PROMPT_CLOSED: &str = "This prompt is no longer open.";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Allow,
    AllowForSession,
    Deny,
}

impl From<Behavior> for Decision {
    fn from(behavior: Behavior) -> Self {
        if behavior == Behavior::Allow { Self::Allow } else { Self::Deny }
    }
}

/// An approver's decision on one open prompt, which is not yet stored.
pub struct PendingVerdict {
    prompt: OpenPrompt,
    detail: PermissionDetail,
    decision: Decision,
    reason: Option<String>,
}

pub enum VerdictMatch {
    None,
    Prompt(Box<PendingVerdict>),
    /// A `yes` or `no` that identifies no prompt. Holds the request ID of the newest open one.
    Unaddressed(String),
}

impl PendingVerdict {
    fn new(prompt: OpenPrompt, decision: Decision, reason: Option<String>) -> Self {
        Self { detail: serde_json::from_str(&prompt.detail).unwrap_or_default(), prompt, decision, reason }
    }

    /// Returns the requesting session and the text of an event for it, if the verdict cannot carry the reason.
    pub fn format_reason_event(&self) -> Option<(ProcessId, String)> {
        let reason = self.reason.as_ref().filter(|_| self.detail.uses_standard_relay)?;
        let call = sanitize_line(&self.detail.summary, 200);
        Some((self.prompt.session, format!("[Denied the tool call {call:?}, with this reason:]\n{reason}")))
    }
}

pub struct VerdictHandler {
    pub store: QueueStore,
}

impl VerdictHandler {
    /// Finds the open prompt that `text` answers, by its request ID or because `message` replies to it.
    pub async fn match_typed_verdict(
        &self,
        text: &str,
        message: &Message,
        access: &Access,
    ) -> Result<VerdictMatch, AdapterError> {
        let Some(verdict) = TypedVerdict::parse(text).filter(|_| access.may_approve(&message.from)) else {
            return Ok(VerdictMatch::None);
        };
        let TypedVerdict { behavior, request_id, reason, remainder } = verdict;
        let mut prompts = self.store.prompts().list_open_permissions().await?;
        let has_id = |prompt: &OpenPrompt| request_id.as_ref().is_some_and(|id| prompt.code.eq_ignore_ascii_case(id));
        let (index, reason) = if let Some(index) = prompts.iter().position(has_id) {
            (index, reason)
        } else if let Some(index) = prompts.iter().position(|prompt| is_reply_to_prompt(message, prompt))
            && (behavior == Behavior::Deny || remainder.is_none())
        {
            (index, remainder)
        } else {
            let newest = prompts.into_iter().next().filter(|_| remainder.is_none());
            return Ok(newest.map_or(VerdictMatch::None, |prompt| VerdictMatch::Unaddressed(prompt.code)));
        };
        Ok(VerdictMatch::Prompt(Box::new(PendingVerdict::new(prompts.swap_remove(index), behavior.into(), reason))))
    }

    pub async fn handle_click(
        &self,
        user: &User,
        access: &Access,
        (prompt_id, request_id): (PromptId, String),
        decision: Decision,
    ) -> Result<ClickOutcome, AdapterError> {
        if !access.may_approve(user) {
            return Ok(Err("a verdict from a sender who is not an approver"));
        }
        let prompts = self.store.prompts().list_open_permissions().await?;
        let Some(prompt) = prompts.into_iter().find(|prompt| prompt.id == prompt_id && prompt.code == request_id)
        else {
            return Ok(Ok(PROMPT_CLOSED.into()));
        };
        let verdict = PendingVerdict::new(prompt, decision, None);
        if decision == Decision::AllowForSession && verdict.detail.offer.is_none() {
            return Ok(Err(UNKNOWN_BUTTON));
        }
        let response = match (self.record_verdict(verdict, user, None).await?, decision) {
            (false, _) => PROMPT_CLOSED,
            (true, Decision::Deny) => "Deny was sent.",
            (true, Decision::Allow | Decision::AllowForSession) => "Allow was sent.",
        };
        Ok(Ok(response.into()))
    }

    /// Returns false if the prompt has closed, or if the message with `dedup_key` was already processed.
    pub async fn record_verdict(
        &self,
        PendingVerdict { prompt, detail, decision, reason }: PendingVerdict,
        approver: &User,
        dedup_key: Option<String>,
    ) -> Result<bool, AdapterError> {
        let (name, (behavior, label, verb)) = (
            approver.get_display_name(),
            match decision {
                Decision::Allow => (Behavior::Allow, "Allow", "Allowed"),
                Decision::AllowForSession => (Behavior::Allow, "Allow for this session", "Allowed for the session"),
                Decision::Deny => (Behavior::Deny, "Deny", "Denied"),
            },
        );
        // The host does not report whether it used the chat's verdict or the terminal's.
        let caveat =
            if detail.uses_standard_relay { " If the terminal answered first, that answer stands." } else { "" };
        let reason_note = reason.as_ref().map(|text| format!(" ({})", sanitize_line(text, 200))).unwrap_or_default();
        let audit_record = make_audit_record(&approver.id, &format!("{verb} by {name}{reason_note}"), &detail);
        let grant = detail.offer.filter(|_| decision == Decision::AllowForSession).map(|offer| NewGrant {
            key: offer.key,
            description: offer.rule.map_or(detail.summary, |rule| format!("every call that matches {rule}")),
            approver_id: approver.id.clone(),
            approver_name: name.clone(),
        });
        let response = PromptResponse {
            answer: serde_json::to_string(&behavior).unwrap_or_default(),
            result: format!("{name} chose {label}.{caveat}"),
            answerer: name,
            audit_record: Some(audit_record),
            reason,
            dedup_key,
            grant,
        };
        Ok(self.store.prompts().record_answer(prompt.id, response).await?)
    }
}
