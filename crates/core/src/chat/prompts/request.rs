//! The session's side of a prompt: sends a question or a plan, and waits for an answer.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::future::BoxFuture;
use serde::Deserialize;
use sluice_types::extension;
use tokio::time::{Instant, timeout, timeout_at};

use crate::channel::host::HostHandle;
use crate::chat::access::source::AccessSource;
use crate::chat::http::clock::PlatformClock;
use crate::chat::markdown::{RichText, Style};
use crate::chat::model::address::{ChatAddress, ChatScope};
use crate::chat::model::button::{Button, MAX_BUTTONS};
use crate::chat::outbound::message::{MessageSource, OutgoingMessage, Recipient};
use crate::chat::outbound::origin::is_relayed;
use crate::chat::outbound::sender::MessageSender;
use crate::chat::prompts::question::{Answer, Question};
use crate::model::ids::{OutboxId, PromptId};
use crate::store::QueueStore;
use crate::store::outbox::OutboxStatus;
use crate::store::prompts::RecordedAnswer;

/// The characters that a prompt's last message reserves for the edit that shows the result.
const RESULT_LENGTH: usize = 200;
/// One button is reserved for "Done".
const MAX_OPTIONS: usize = MAX_BUTTONS - 1;
/// About 25 messages on Telegram, or 50 on Discord.
pub(super) const MAX_PROMPT_BYTES: usize = 100_000;
const SCOPE_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_LABEL: &str = "Accept";

/// One of the `questions` of `AskUserQuestion`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct QuestionRequest {
    pub question: String,
    #[serde(default)]
    options: Vec<QuestionOption>,
    #[serde(default)]
    multi_select: bool,
}

#[derive(Deserialize)]
struct QuestionOption {
    label: String,
    #[serde(default)]
    description: String,
}

impl From<QuestionRequest> for extension::Question {
    fn from(QuestionRequest { question, options, multi_select }: QuestionRequest) -> Self {
        let convert = |QuestionOption { label, description }| extension::QuestionOption { label, description };
        Self { question, options: options.into_iter().map(convert).collect(), is_multi_select: multi_select }
    }
}

pub enum PlanReview {
    Accepted,
    Rejected { comment: Option<String> },
}

pub struct PromptSender {
    pub sender: Arc<MessageSender>,
    pub access: Arc<AccessSource>,
    pub store: QueueStore,
    pub clock: PlatformClock,
    pub host: HostHandle,
}

pub(super) struct PromptContent<'a> {
    pub prompt_id: PromptId,
    pub text: RichText,
    /// Attached to the last part, so that they appear only after the whole text.
    pub buttons: Vec<Button>,
    pub turn_chat: Option<&'a ChatAddress>,
}

/// Expires a prompt even if the waiting future is dropped, which happens when its turn is cancelled.
struct ExpiryGuard<'a>(&'a PromptSender, PromptId);

impl Drop for ExpiryGuard<'_> {
    fn drop(&mut self) {
        let (store, prompt_id) = (self.0.store.clone(), self.1);
        self.0.sender.tasks().spawn(async move { Ok(store.prompts().expire_prompts(Some(prompt_id)).await?) });
    }
}

impl PromptSender {
    /// Asks each of `requests` in order. Returns `None` if one is still unanswered at `deadline`.
    pub async fn ask_questions(
        &self,
        address: &ChatAddress,
        requests: &[extension::Question],
        deadline: Instant,
    ) -> Result<Option<Vec<Answer>>> {
        ensure!(!requests.is_empty(), "the list of questions is empty");
        let option_count = requests.iter().map(|request| request.options.len()).max().unwrap_or(0);
        ensure!(option_count <= MAX_OPTIONS, "question has {option_count} options; the maximum is {MAX_OPTIONS}");
        let mut answers = Vec::new();
        for (index, request) in requests.iter().enumerate() {
            let question = Question {
                labels: request.options.iter().map(|option| option.label.clone()).collect(),
                is_multi_select: request.is_multi_select,
                ..self.make_question(address)
            };
            let counter =
                if requests.len() > 1 { format!("({} of {}) ", index + 1, requests.len()) } else { String::new() };
            let mut text = RichText::styled(format!("{counter}{}", request.question), Style::Bold);
            for (number, extension::QuestionOption { label, description }) in (1..).zip(&request.options) {
                let marker = if question.is_numbered() { format!("{number}.") } else { "•".into() };
                let separator = if description.is_empty() { "" } else { ": " };
                text = text.join("\n", RichText::literal(format!("{marker} {label}{separator}{description}")));
            }
            let hint = if request.is_multi_select { "Choose any, then Done" } else { "Choose one" };
            let text = text.join("\n\n", RichText::literal(format!("{hint}, or reply with an answer of your own.")));
            let recipients = vec![Recipient::Chat(address.clone())];
            let Some(answer) = self.ask_question(&question, recipients, text, deadline).await? else {
                return Ok(None);
            };
            answers.push(answer);
        }
        Ok(Some(answers))
    }

    /// Sends `plan` to the approvers, and notifies `address` if it is not one of their chats. Returns `None` at
    /// `deadline`.
    pub async fn request_plan_review(
        &self,
        address: &ChatAddress,
        plan: &str,
        deadline: Instant,
    ) -> Result<Option<PlanReview>> {
        ensure!(!plan.trim().is_empty(), "the plan is empty");
        ensure!(plan.len() <= MAX_PROMPT_BYTES, "the plan is longer than {MAX_PROMPT_BYTES} bytes");
        let (approvers, access) = (self.list_approvers()?, self.access.get_rules()?);
        if !matches!(self.find_chat_scope(address).await, Some(ChatScope::Direct(id)) if access.is_approver(&id)) {
            self.sender
                .send_session_notice([address.clone()], "The session has a plan, which is now with the approvers.");
        }
        let question = Question {
            labels: vec![ACCEPT_LABEL.into(), "Send back".into()],
            for_approvers: true,
            ..self.make_question(address)
        };
        let text = RichText::styled("Plan", Style::Bold)
            .join("\n\n", RichText::from_markdown(plan))
            .join("\n\n", RichText::literal("Accept it, or reply with what should change."));
        Ok(self.ask_question(&question, approvers, text, deadline).await?.map(|answer| match answer {
            Answer::Selection(labels) if labels == [ACCEPT_LABEL] => PlanReview::Accepted,
            Answer::Selection(_) => PlanReview::Rejected { comment: None },
            Answer::FreeText(text) if text.trim_end_matches(['.', '!']).eq_ignore_ascii_case("yes") => {
                PlanReview::Accepted
            }
            Answer::FreeText(comment) => PlanReview::Rejected { comment: Some(comment) },
        }))
    }

    fn make_question(&self, address: &ChatAddress) -> Question {
        Question {
            turn_chat: Some(address.clone()),
            is_session_shared: self.host.supports_extension() || is_relayed(address),
            asked_at: self.clock.now(),
            ..Question::default()
        }
    }

    async fn ask_question(
        &self,
        question: &Question,
        recipients: Vec<Recipient>,
        text: RichText,
        deadline: Instant,
    ) -> Result<Option<Answer>> {
        let prompt_id = self.store.prompts().open_question(serde_json::to_string(question)?).await?;
        let buttons = question.make_buttons(prompt_id);
        let content = PromptContent { prompt_id, text, buttons, turn_chat: question.turn_chat.as_ref() };
        let answer = self.wait_for_answer(prompt_id, Box::pin(self.enqueue_prompt(recipients, &content)), deadline);
        Ok(answer.await?.map(|recorded| serde_json::from_str(&recorded.answer)).transpose()?)
    }

    /// Runs `send`, and closes the prompt on return. Fails if the platform rejects every message that `send` enqueued.
    pub(super) async fn wait_for_answer(
        &self,
        prompt_id: PromptId,
        send: BoxFuture<'_, Result<Vec<OutboxId>>>,
        deadline: Instant,
    ) -> Result<Option<RecordedAnswer>> {
        let (prompts, _guard) = (self.store.prompts(), ExpiryGuard(self, prompt_id));
        let wait_until_closed = async {
            let mut changes = self.store.subscribe_to_changes();
            while prompts.is_open(prompt_id).await? {
                changes.changed().await;
            }
            anyhow::Ok(())
        };
        let send_and_verify = async { self.wait_until_any_sent(send.await?).await };
        let result = timeout_at(deadline, async {
            tokio::select! {
                result = wait_until_closed => result,
                Err(error) = send_and_verify => Err(error),
            }
        })
        .await;
        // Expires before reading, so that a concurrent answer is either returned here or delivered as a message.
        prompts.expire_prompts(Some(prompt_id)).await?;
        match prompts.get_recorded_answer(prompt_id).await? {
            Some(answer) => Ok(Some(answer)),
            None => result.unwrap_or(Ok(())).map(|()| None),
        }
    }

    async fn wait_until_any_sent(&self, outbox_ids: Vec<OutboxId>) -> Result<()> {
        let mut reason = String::new();
        for id in outbox_ids {
            let report = self.sender.wait_for_result(id).await?;
            if report.status != OutboxStatus::Failed {
                return Ok(());
            }
            reason = report.reason.unwrap_or_default();
        }
        bail!("the prompt could not be sent: {reason}")
    }

    pub(super) fn list_approvers(&self) -> Result<Vec<Recipient>> {
        let access = self.access.get_rules()?;
        let approvers: Vec<_> = access.list_approvers().map(|user_id| Recipient::User(user_id.into())).collect();
        ensure!(!approvers.is_empty(), "no approver is available");
        Ok(approvers)
    }

    /// Returns `None` if the chat is not authorized, or the platform does not respond in time.
    pub(super) async fn find_chat_scope(&self, address: &ChatAddress) -> Option<ChatScope> {
        let chat = timeout(SCOPE_LOOKUP_TIMEOUT, self.sender.authorize_chat(&address.without_thread())).await;
        Some(chat.ok()?.ok()?.scope().clone())
    }

    pub(super) async fn enqueue_prompt(
        &self,
        recipients: Vec<Recipient>,
        content: &PromptContent<'_>,
    ) -> Result<Vec<OutboxId>> {
        let mut outbox_ids = Vec::new();
        for recipient in recipients {
            let mut message = OutgoingMessage::new(MessageSource::Session, content.text.clone())
                .with_buttons(content.buttons.clone())
                .with_prompt(content.prompt_id);
            message.reserved_length = RESULT_LENGTH;
            if let Some(address) = content.turn_chat {
                message = message.with_origin_of(address);
            }
            outbox_ids.push(self.sender.enqueue_message(recipient, message).await?);
        }
        Ok(outbox_ids)
    }
}
