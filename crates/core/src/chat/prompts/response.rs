//! The receiver's side of a question or a plan: stores its answer. Also removes the buttons of every ended prompt.

use std::sync::Arc;

use parking_lot::Mutex;
use sluice_types::text::sanitize_line;

use crate::chat::access::rules::Access;
use crate::chat::http::clock::CLOCK_TOLERANCE;
use crate::chat::markdown::{RichText, Style};
use crate::chat::model::address::{ChatAddress, ChatScope};
use crate::chat::model::button::{ClickOutcome, QuestionInput, UNKNOWN_BUTTON};
use crate::chat::model::error::AdapterError;
use crate::chat::model::message::{ButtonClick, Message, User, UserKind};
use crate::chat::outbound::message::{MessageSource, OutgoingMessage, PromptMessage};
use crate::chat::outbound::sender::MessageSender;
use crate::chat::prompts::question::{Answer, InputOutcome, Question};
use crate::model::ids::PromptId;
use crate::model::routing::{self, RouteTarget};
use crate::store::audit::{AuditKind, AuditRecord};
use crate::store::prompts::{EndedPrompt, OpenPrompt, PromptResponse};
use crate::store::{Changes, QueueStore};

const QUESTION_CLOSED: &str = "This question is no longer open.";

type OpenQuestions = Vec<(OpenPrompt, Question)>;

pub struct ResponseHandler {
    sender: Arc<MessageSender>,
    store: QueueStore,
    /// Set while no question is open. Saves a query for each message until the store changes.
    empty_until: Mutex<Option<Changes>>,
}

impl ResponseHandler {
    pub fn new(sender: Arc<MessageSender>, store: QueueStore) -> Self {
        Self { sender, store, empty_until: Mutex::default() }
    }

    pub async fn list_open_questions(&self) -> Result<OpenQuestions, AdapterError> {
        let changes = self.store.subscribe_to_changes();
        let records = self.store.prompts().list_open_questions().await?;
        *self.empty_until.lock() = records.is_empty().then_some(changes);
        let parse = |record: OpenPrompt| serde_json::from_str(&record.detail).ok().map(|question| (record, question));
        Ok(records.into_iter().filter_map(parse).collect())
    }

    /// Returns the questions of all sessions that `message` could answer.
    pub async fn list_answerable_questions(
        &self,
        message: &Message,
        target: &RouteTarget,
        access: &Access,
    ) -> Result<OpenQuestions, AdapterError> {
        if self.empty_until.lock().as_ref().is_some_and(|changes| !changes.has_changed()) {
            return Ok(Vec::new());
        }
        let mut questions = self.list_open_questions().await?;
        questions.retain(|(record, question)| {
            let is_for_question = is_reply_to_prompt(message, record)
                || question.turn_chat.as_ref() == Some(&message.address)
                || (!question.is_session_shared
                    && (*target != RouteTarget::Chat || (question.for_approvers && message.address.thread.is_none())));
            may_answer(question, &message.from, (&message.address, &message.scope), access)
                && is_for_question
                && message.at.plus(CLOCK_TOLERANCE) >= question.asked_at
        });
        Ok(questions)
    }

    /// Returns whether `text` answered one of `questions`: the one that `message` replies to, or else the newest of
    /// the session to which `message` is routed.
    pub async fn handle_typed_answer(
        &self,
        questions: &OpenQuestions,
        text: &str,
        message: &Message,
        target: &RouteTarget,
    ) -> Result<bool, AdapterError> {
        let binding = self.store.chats().get_binding(message.address.to_string(), message.get_parent_chat_id()).await?;
        let sessions = self.store.queue().list_sessions().await?;
        let session_id = routing::select_session(target, &binding, &sessions).map(|session| session.id);
        let replied = questions.iter().find(|(record, _)| is_reply_to_prompt(message, record));
        let routed = questions.iter().find(|(record, _)| Some(record.session) == session_id);
        let Some((record, question)) = replied.or(routed) else { return Ok(false) };
        let response = make_response(question, &question.parse_answer(text), &message.from, Some(message.key.clone()));
        Ok(self.store.prompts().record_answer(record.id, response).await?)
    }

    pub async fn handle_answer_click(
        &self,
        click: &ButtonClick,
        access: &Access,
        prompt_id: PromptId,
        input: QuestionInput,
    ) -> Result<ClickOutcome, AdapterError> {
        let questions = self.list_open_questions().await?;
        let Some((record, mut question)) = questions.into_iter().find(|(record, _)| record.id == prompt_id) else {
            return Ok(Ok(QUESTION_CLOSED.into()));
        };
        if !may_answer(&question, &click.from, (&click.address, &click.scope), access) {
            return Ok(Err("an answer from a sender who was not asked"));
        }
        let prompts = self.store.prompts();
        Ok(Ok(match question.apply_input(input) {
            None => return Ok(Err(UNKNOWN_BUTTON)),
            Some(InputOutcome::EmptySelection) => "Choose at least one, or reply with an answer of your own.".into(),
            Some(InputOutcome::Answered(answer)) => {
                let response = make_response(&question, &answer, &click.from, None);
                let is_recorded = prompts.record_answer(prompt_id, response).await?;
                String::from(if is_recorded { "Your answer was sent." } else { QUESTION_CLOSED })
            }
            Some(InputOutcome::SelectionChanged) => {
                prompts.set_detail(prompt_id, serde_json::to_string(&question).unwrap_or_default()).await?;
                self.update_buttons(&record, &question).await.map_err(make_store_error)?;
                let selection = question.make_answer(&question.selected_indexes).to_text();
                format!("Chosen so far: {}", sanitize_line(&selection, 100))
            }
        }))
    }

    /// The outbox drops the edit if the question closes first, so a closed question never gets its buttons back.
    async fn update_buttons(&self, record: &OpenPrompt, question: &Question) -> anyhow::Result<()> {
        for PromptMessage { address, message_id, text } in PromptMessage::parse_all(&record.messages) {
            let edit = OutgoingMessage::new(MessageSource::Receiver, text).with_edit_target(message_id);
            let edit = edit.with_buttons(question.make_buttons(record.id)).with_prompt(record.id);
            self.sender.enqueue_message(address, edit).await?;
        }
        Ok(())
    }

    /// Replaces the buttons with the result.
    pub async fn close_prompt(&self, prompt: EndedPrompt) -> anyhow::Result<()> {
        let result = prompt.result.unwrap_or_else(|| "This prompt is no longer open here.".into());
        for PromptMessage { address, message_id, text } in PromptMessage::parse_all(&prompt.messages) {
            let text = text.join("\n\n", RichText::styled(&*result, Style::Italic));
            let edit = OutgoingMessage::new(MessageSource::Receiver, text).with_edit_target(message_id);
            self.sender.enqueue_message(address, edit).await?;
        }
        Ok(())
    }
}

/// Converts an error of the outbox, which can fail only in the store.
pub fn make_store_error(error: anyhow::Error) -> AdapterError {
    AdapterError::Transient(format!("{error:#}"))
}

pub(super) fn is_reply_to_prompt(message: &Message, prompt: &OpenPrompt) -> bool {
    let quoted_id = message.quote.as_ref().and_then(|quote| quote.id.as_ref());
    PromptMessage::parse_all(&prompt.messages).any(|sent| {
        sent.address.chat == message.address.chat
            && quoted_id.or(message.address.thread.as_ref()) == Some(&sent.message_id)
    })
}

/// `user` must already be authorized in the chat at `address`.
fn may_answer(question: &Question, user: &User, (address, scope): (&ChatAddress, &ChatScope), access: &Access) -> bool {
    if question.for_approvers {
        access.may_approve(user) && scope.room().is_none()
    } else {
        user.kind == UserKind::Human
            && question.turn_chat.as_ref().is_some_and(|turn_chat| turn_chat.chat == address.chat)
    }
}

fn make_response(question: &Question, answer: &Answer, user: &User, dedup_key: Option<String>) -> PromptResponse {
    let (name, text) = (user.get_display_name(), answer.to_text());
    let audit_record = question.for_approvers.then(|| AuditRecord {
        kind: AuditKind::Verdict,
        actor: user.id.clone(),
        chat: question.turn_chat.as_ref().map(ToString::to_string),
        detail: format!("{name} answered a plan: {}", sanitize_line(&text, 200)),
    });
    PromptResponse {
        answer: serde_json::to_string(answer).unwrap_or_default(),
        result: format!("{name} answered: {}", sanitize_line(&text, 40)),
        answerer: name,
        dedup_key,
        audit_record,
        ..PromptResponse::default()
    }
}
