//! Handles the requests of the `sluice/host` extension: a turn's events, its answer and its prompts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sluice_types::escape::escape_channel_tags;
use sluice_types::extension::{
    ApprovalResponse, EndReason, HostRequest, Question, QuestionsResponse, RequestBody, TurnEvent,
};
use sluice_types::text::sanitize_line;
use tokio::time::Instant;

use crate::chat::markdown::RichText;
use crate::chat::model::address::ChatAddress;
use crate::chat::model::button::{Button, ButtonAction};
use crate::chat::outbound::message::{MessageSource, OutgoingMessage};
use crate::chat::outbound::origin::is_relayed;
use crate::chat::outbound::sender::MessageSender;
use crate::chat::outbound::typing::TypingIndicators;
use crate::chat::prompts::context::PromptContext;
use crate::chat::prompts::request::{PlanReview, PromptSender};
use crate::chat::turns::progress::reporter::{PendingPrompt, ProgressHandle, ProgressReporter};
use crate::chat::turns::progress::state::{Outcome, PromptKind};
use crate::model::ids::EventId;
use crate::model::time::format_duration;
use crate::store::QueueStore;

const MAX_ERROR_LENGTH: usize = 1_000;

pub struct HostRequestHandler {
    pub sender: Arc<MessageSender>,
    pub typing: Arc<TypingIndicators>,
    pub prompts: Arc<PromptSender>,
    pub reporter: Arc<ProgressReporter>,
    pub store: QueueStore,
    pub answer_timeout: Duration,
    /// The ID and the progress of each chat's running turn.
    pub running_turns: Mutex<HashMap<ChatAddress, (String, ProgressHandle)>>,
}

/// The turn that a request refers to.
struct HostTurn {
    id: String,
    address: ChatAddress,
    event_id: Option<String>,
}

impl HostRequestHandler {
    pub async fn handle_request(&self, request: HostRequest) -> Result<Value> {
        let HostRequest { turn_id, session_id, chat_id, event_id, body } = request;
        let chat_id = chat_id.context("the request has no chat_id")?;
        let turn = HostTurn { id: turn_id, address: ChatAddress::parse(&chat_id), event_id };
        Ok(match body {
            RequestBody::Event(TurnEvent::Started) => {
                self.start_turn(turn, session_id);
                json!({})
            }
            RequestBody::Event(TurnEvent::Ended { reason, text }) => {
                self.end_turn(&turn, reason, &text).await?;
                json!({})
            }
            RequestBody::Event(event) => {
                self.with_progress(&turn, |handle| handle.update_progress(|progress| progress.apply_event(event)));
                json!({})
            }
            RequestBody::Approval(request) => {
                let _pending = self.show_pending_prompt(&turn, PromptKind::Approval);
                let context = PromptContext {
                    event_id: turn.event_id.and_then(|id| id.parse().ok()).map(EventId),
                    chat: Some(turn.address),
                    conversation: chat_id,
                    agent_session: session_id,
                };
                json!(self.prompts.request_approval(request, &context, self.answer_timeout).await?)
            }
            RequestBody::Questions(questions) => json!(self.ask_questions(&turn, questions).await),
            RequestBody::Plan(plan) => json!(self.review_plan(&turn, &plan).await),
        })
    }

    fn start_turn(&self, turn: HostTurn, session_id: String) {
        if self.with_progress(&turn, |_| ()).is_some() {
            return;
        }
        let (store, conversation) = (self.store.clone(), turn.address.to_string());
        self.sender
            .tasks()
            .spawn(async move { Ok(store.grants().end_other_sessions(conversation, session_id).await?) });
        // An unprompted message is a turn without an event. It can overlap the running turn, which keeps its
        // status message and Stop button. A relayed turn never has an event.
        let is_unprompted = turn.event_id.is_none() && !is_relayed(&turn.address);
        if is_unprompted && self.running_turns.lock().contains_key(&turn.address) {
            return;
        }
        let handle = self.reporter.start_turn(turn.address.clone());
        self.running_turns.lock().insert(turn.address, (turn.id, handle));
    }

    /// Stores the answer and the notice in the outbox. Their deduplication keys make a repeated call harmless.
    async fn end_turn(&self, turn: &HostTurn, reason: EndReason, text: &str) -> Result<()> {
        let (address, has_text) = (&turn.address, !text.trim().is_empty());
        let format_error = |error: &str| sanitize_line(error.trim(), MAX_ERROR_LENGTH);
        let (mut notice_key, mut buttons) = (format!("turn/{}/notice", turn.id), Vec::new());
        let (outcome, notice) = match reason {
            // A relayed turn may have sent its answer separately.
            EndReason::Completed if has_text || is_relayed(address) => (Outcome::Completed, None),
            EndReason::Completed => (Outcome::Completed, Some("The agent finished without a text answer.".into())),
            EndReason::Cancelled => (Outcome::Stopped, Some("Stopped.".into())),
            EndReason::Failed(error) => (Outcome::Failed, Some(format!("The turn failed: {}", format_error(&error)))),
            EndReason::Interrupted(cause) => {
                let action = ButtonAction::Command { name: "continue".into(), arguments: String::new() };
                buttons.extend((!is_relayed(address)).then(|| Button::new("Continue", &action)));
                let notice = format!("The turn was interrupted, and is not run again: {}", format_error(&cause));
                (Outcome::Interrupted, Some(notice))
            }
            EndReason::NotStarted(error) => {
                // Each retry is a new turn. The chat is notified once for the event, or for a relayed conversation,
                // whose requests have no event ID.
                if turn.event_id.is_some() || is_relayed(address) {
                    notice_key = format!("not-started/{address}/{}", turn.event_id.as_deref().unwrap_or_default());
                }
                let notice =
                    format!("The agent could not start, so the message stays queued: {}", format_error(&error));
                (Outcome::Failed, Some(notice))
            }
        };
        self.typing.stop_indicator(address);
        if has_text {
            self.sender.enqueue_answer(address.clone(), text, format!("turn/{}/answer", turn.id)).await?;
        }
        if let Some(notice) = notice {
            let message = OutgoingMessage::new(MessageSource::Session, RichText::literal(notice));
            self.sender
                .enqueue_message(address.clone(), message.with_buttons(buttons).with_dedup_key(notice_key))
                .await?;
        }
        // The edit of the status message is queued after the answer, so that it does not delay it.
        if self.with_progress(turn, |handle| handle.end_turn(outcome)).is_some() {
            self.running_turns.lock().remove(address);
        }
        Ok(())
    }

    async fn ask_questions(&self, turn: &HostTurn, questions: Vec<Question>) -> QuestionsResponse {
        let _pending = self.show_pending_prompt(turn, PromptKind::Question);
        let result = self.prompts.ask_questions(&turn.address, &questions, Instant::now() + self.answer_timeout).await;
        let answers = self.report_unanswered_prompt(turn, "question", result).ok().map(|answers| {
            let answers = answers.iter().map(|answer| escape_channel_tags(&answer.to_text()).into_owned());
            questions.into_iter().map(|question| question.question).zip(answers).collect()
        });
        QuestionsResponse { answers }
    }

    async fn review_plan(&self, turn: &HostTurn, plan: &str) -> ApprovalResponse {
        let _pending = self.show_pending_prompt(turn, PromptKind::Approval);
        let result = self.prompts.request_plan_review(&turn.address, plan, Instant::now() + self.answer_timeout).await;
        let reason = self.report_unanswered_prompt(turn, "plan", result).map_or_else(Some, format_plan_rejection);
        ApprovalResponse { is_allowed: reason.is_none(), grants_rule: false, reason }
    }

    /// Returns the answer in `result`. If there is none, notifies the chat and returns the notice as the error.
    fn report_unanswered_prompt<T>(
        &self,
        turn: &HostTurn,
        subject: &str,
        result: Result<Option<T>>,
    ) -> Result<T, String> {
        let notice = match result {
            Ok(Some(answer)) => return Ok(answer),
            Ok(None) => format!("The agent's {subject} got no answer within {}.", format_duration(self.answer_timeout)),
            Err(error) => format!("The agent's {subject} could not be shown: {error:#}"),
        };
        self.sender.send_session_notice([turn.address.clone()], &notice);
        Err(notice)
    }

    fn show_pending_prompt(&self, turn: &HostTurn, kind: PromptKind) -> Option<PendingPrompt> {
        self.with_progress(turn, |handle| handle.show_pending_prompt(kind))
    }

    /// Calls `operation` if `turn` is running.
    fn with_progress<T>(&self, turn: &HostTurn, operation: impl FnOnce(&ProgressHandle) -> T) -> Option<T> {
        let running_turns = self.running_turns.lock();
        running_turns.get(&turn.address).filter(|(id, _)| *id == turn.id).map(|(_, handle)| operation(handle))
    }
}

/// Returns the reason to give the agent, or `None` if the plan was accepted.
pub(super) fn format_plan_rejection(review: PlanReview) -> Option<String> {
    match review {
        PlanReview::Accepted => None,
        PlanReview::Rejected { comment: Some(text) } => {
            Some(format!("The user sent the plan back with this comment: {}", escape_channel_tags(&text)))
        }
        PlanReview::Rejected { comment: None } => {
            Some("The user sent the plan back. Ask them what should change.".into())
        }
    }
}
