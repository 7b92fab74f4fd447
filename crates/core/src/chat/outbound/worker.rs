//! Sends the messages of the outbox: in order within each chat, at the platform's rate, and at least once.
//!
//! A process sends its own messages, and those of processes that have exited.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sluice_types::text::sanitize_line;
use tokio::sync::RwLock;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::chat::access::authorize::AuthorizedChat;
use crate::chat::adapter::Action;
use crate::chat::model::error::AdapterError;
use crate::chat::outbound::executor::ActionExecutor;
use crate::chat::outbound::files::OutboxFiles;
use crate::chat::outbound::message::{MessageSource, OutgoingMessage, PromptMessage, Recipient};
use crate::chat::outbound::payload::{Part, Payload, build_notice_row};
use crate::chat::outbound::rate_limit::RateLimiter;
use crate::model::health::{Health, HealthComponent};
use crate::model::ids::{OutboxId, ProcessId};
use crate::model::time::Timestamp;
use crate::state::limits::Limits;
use crate::state::lock;
use crate::store::error::StoreError;
use crate::store::outbox::{OutboxStatus, QueueHead, QueuedMessage, SentPart};
use crate::store::sent_messages::SentMessage;
use crate::sys::backoff::Backoff;

/// How long a tool call waits for its message to be sent before it reports it as queued.
pub const RESULT_TIMEOUT: Duration = Duration::from_secs(5);
/// How often the owner of another process's queued message is checked for having exited or stopped.
const OWNER_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The number of indeterminate errors for one part, while other requests succeed, after which the message fails. It
/// bounds the duplicates, and how long a message that the platform cannot process blocks its chat.
const MAX_INDETERMINATE_ERRORS: u32 = 20;
/// Multiplied by the square of that count, this is the minimum retry delay. The delays total about eight minutes.
const INDETERMINATE_DELAY: Duration = Duration::from_millis(200);
/// After this many failed searches for an earlier attempt's message, the part is sent again.
const MAX_FAILED_SEARCHES: u32 = 10;
const DUPLICATE_WARNING: &str = "it may appear twice, because the result of an earlier attempt is unknown";

pub(super) struct OutboxWorker {
    pub executor: ActionExecutor,
    pub files: OutboxFiles,
    pub limits: Limits,
    pub health: Health,
    pub process_id: ProcessId,
    /// An older message may have been attempted by the worker that a reload of the settings replaced.
    pub start_time: Timestamp,
    pub rate_limiter: RateLimiter,
    /// The chats for which a task is sending a message.
    pub active_chats: Mutex<HashSet<String>>,
    /// Locked for reading from the start of a request until its result is stored.
    pub requests_in_flight: RwLock<()>,
}

/// Removes a chat from `active_chats` when dropped, which also happens if its task panics or is aborted.
struct ActiveChatGuard(Arc<OutboxWorker>, String);

impl Drop for ActiveChatGuard {
    fn drop(&mut self) {
        self.0.active_chats.lock().remove(&self.1);
    }
}

/// A message that this process is sending.
struct Transmission {
    id: OutboxId,
    /// The key of the message's order.
    chat: String,
    queued_at: Timestamp,
    nonce: String,
    payload: Payload,
    attempts: Attempts,
}

/// What is known about the earlier attempts to send the next part.
#[derive(Default)]
struct Attempts {
    may_have_succeeded: bool,
    indeterminate_count: u32,
    failed_search_count: u32,
}

enum Step {
    /// A part was sent, or was replaced with its plain text.
    Advanced,
    /// The recipient was resolved to another chat, in whose order the message now waits.
    Moved,
    PromptClosed,
}

impl OutboxWorker {
    pub async fn run(self: &Arc<Self>) -> Infallible {
        let store = &self.executor.store;
        let (mut changes, mut tasks) = (store.subscribe_to_changes(), JoinSet::new());
        if let Ok(nonces) = store.outbox().list_queued_nonces().await {
            self.files.delete_orphaned_files(&nonces);
        }
        loop {
            let heads = store.outbox().list_heads().await;
            let should_poll = heads.as_ref().map_or(true, |heads| heads.iter().any(|head| !head.is_claimable));
            for head in heads.into_iter().flatten() {
                if !head.is_claimable {
                    lock::resume_if_stopped(&self.executor.state, head.owner);
                } else if self.active_chats.lock().insert(head.chat.clone()) {
                    let guard = ActiveChatGuard(self.clone(), head.chat.clone());
                    tasks.spawn(async move { guard.0.process_head(head).await });
                }
            }
            tokio::select! {
                () = changes.changed() => {}
                Some(result) = tasks.join_next() => {
                    if !matches!(result, Ok(Ok(()))) {
                        sleep(OWNER_CHECK_INTERVAL).await;
                    }
                }
                () = sleep(OWNER_CHECK_INTERVAL), if should_poll => {}
            }
        }
    }

    /// After an error the message is still queued, and `run` passes it again.
    async fn process_head(&self, QueueHead { id, chat, owner, .. }: QueueHead) -> Result<(), StoreError> {
        let outbox = self.executor.store.outbox();
        if owner != self.process_id {
            outbox.claim_message(id, owner).await?;
        }
        let Some(QueuedMessage { at, nonce, payload }) = outbox.get_owned_message(id).await? else { return Ok(()) };
        match serde_json::from_str(&payload) {
            Ok(payload) => {
                let may_have_succeeded = owner != self.process_id || at < self.start_time;
                let attempts = Attempts { may_have_succeeded, ..Attempts::default() };
                self.send_message(Transmission { id, chat, queued_at: at, nonce, payload, attempts }).await
            }
            Err(error) => outbox.set_status(id, OutboxStatus::Failed, format!("invalid stored message: {error}")).await,
        }
    }

    async fn send_message(&self, mut message: Transmission) -> Result<(), StoreError> {
        let outbox = self.executor.store.outbox();
        let (mut backoff, mut last_reason) = (Backoff::new(Duration::from_millis(200), Duration::from_secs(5)), None);
        while !message.payload.unsent_parts.is_empty() {
            let error = match self.send_next_part(&mut message).await {
                Ok(Step::Advanced) => {
                    backoff.reset();
                    last_reason = None;
                    continue;
                }
                Ok(Step::Moved) => return Ok(()),
                Ok(Step::PromptClosed) => {
                    return outbox.set_status(message.id, OutboxStatus::Dropped, "the prompt has closed".into()).await;
                }
                Err(error) => error,
            };
            if self.is_permanent(&error, &mut message).await {
                self.record_failure(&message, &error).await?;
                break;
            }
            let reason = error.to_string();
            if last_reason.as_ref() != Some(&reason) {
                // Only `log` and `status` need the reason, so a failed write does not interrupt the backoff.
                let _ = outbox.set_status(message.id, OutboxStatus::Queued, reason.clone()).await;
                last_reason = Some(reason);
            }
            let delay = match error {
                AdapterError::RateLimited(delay) => delay,
                _ => backoff.next_delay().max(INDETERMINATE_DELAY * message.attempts.indeterminate_count.pow(2)),
            };
            sleep(delay).await;
        }
        self.files.delete_files(&message.nonce);
        Ok(())
    }

    /// A `Fatal` error is not permanent: the message is sent once the settings are corrected.
    async fn is_permanent(&self, error: &AdapterError, message: &mut Transmission) -> bool {
        match error {
            AdapterError::RateLimited(_) | AdapterError::Transient(_) | AdapterError::Fatal(_) => false,
            AdapterError::Indeterminate(_) => {
                let attempts = &mut message.attempts;
                // If another request fails too, the cause is an outage and not this message.
                attempts.indeterminate_count += u32::from(self.executor.adapter.get_identity().await.is_ok());
                attempts.indeterminate_count >= MAX_INDETERMINATE_ERRORS
            }
            AdapterError::InvalidFormatting(_) | AdapterError::ChatMigrated(_) | AdapterError::Rejected(_) => true,
        }
    }

    async fn send_next_part(&self, message: &mut Transmission) -> Result<Step, AdapterError> {
        let ActionExecutor { profile, adapter, store, .. } = &self.executor;
        if let Some(prompt_id) = message.payload.prompt_id
            && !store.prompts().is_open(prompt_id).await?
        {
            return Ok(Step::PromptClosed);
        }
        let address = match &message.payload.recipient {
            Recipient::Chat(address) => address.clone(),
            Recipient::User(user_id) => adapter.open_direct_chat(user_id).await?,
        };
        if address.chat != message.chat {
            store.outbox().set_chat(message.id, address.chat.clone(), address.to_string()).await?;
            return Ok(Step::Moved);
        }
        let chat = self.executor.authorize_chat(&address).await?;
        let (direct_interval, room_interval) = profile.send_interval;
        let send_interval = if chat.scope().room().is_some() { room_interval } else { direct_interval };
        self.rate_limiter.wait_for_slot(&address.chat, send_interval).await;

        let _in_flight = self.requests_in_flight.read().await;
        match self.execute_next_part(&chat, message).await {
            Ok(message_id) => self.record_part(&chat, message, message_id).await,
            Err(AdapterError::InvalidFormatting(_)) if self.remove_formatting(&mut message.payload) => {}
            Err(error) => return Err(error),
        }
        Ok(Step::Advanced)
    }

    /// Returns the platform's message ID.
    async fn execute_next_part(
        &self,
        chat: &AuthorizedChat,
        message: &mut Transmission,
    ) -> Result<String, AdapterError> {
        let payload = &message.payload;
        let thread_root = self.executor.find_thread_root(chat, payload.origin).await?;
        let quoted_id = payload.reply_to.as_deref().filter(|_| self.executor.should_quote(payload.sent_count));
        let (reply_to, buttons) = (thread_root.as_deref().or(quoted_id), &payload.list_next_buttons());
        // Every process computes the same nonce for a part. Discord allows 25 characters.
        let nonce = &format!("{}{:x}", message.nonce, payload.sent_count);
        let file;
        let action = match (&payload.unsent_parts[0], &payload.edit_target) {
            (Part::Text(text), Some(message_id)) => Action::Edit { message_id, text, buttons },
            (Part::Text(text), None) => Action::Send { text, reply_to, buttons, nonce },
            (Part::File { name, index }, _) => {
                file = (self.files.open_file(&message.nonce, *index, name))
                    .map_err(|error| AdapterError::Rejected(format!("failed to read the copy of {name}: {error}")))?;
                Action::Upload { file: &file, reply_to, nonce }
            }
        };
        let (attempts, mut may_be_duplicated) = (&mut message.attempts, false);
        if attempts.may_have_succeeded && payload.edit_target.is_none() {
            match self.find_unrecorded_message(chat, &action, message.queued_at).await {
                Ok(Some(message_id)) => return Ok(message_id),
                Ok(None) => {}
                Err(error @ AdapterError::RateLimited(_)) => return Err(error),
                Err(AdapterError::Transient(cause) | AdapterError::Indeterminate(cause))
                    if attempts.failed_search_count < MAX_FAILED_SEARCHES =>
                {
                    attempts.failed_search_count += 1;
                    return Err(AdapterError::Transient(cause));
                }
                Err(_) => may_be_duplicated = true,
            }
        }
        let result = self.executor.execute_action(chat, &action).await;
        attempts.may_have_succeeded |= matches!(result, Err(AdapterError::Indeterminate(_)));
        let message_id = payload.edit_target.clone().or(result?).unwrap_or_default();
        message.payload.may_be_duplicated |= may_be_duplicated;
        Ok(message_id)
    }

    /// Returns the ID of a message that an earlier attempt of `action` created.
    async fn find_unrecorded_message(
        &self,
        chat: &AuthorizedChat,
        action: &Action<'_>,
        queued_at: Timestamp,
    ) -> Result<Option<String>, AdapterError> {
        let ActionExecutor { adapter, store, .. } = &self.executor;
        // A candidate may be another message with the same content.
        for id in adapter.find_sent_messages(chat, action, Timestamp::now().duration_since(queued_at)).await? {
            if !store.outbox().is_recorded(chat.address().chat.clone(), id.clone()).await? {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    /// Replaces the next part with its plain text. Returns false if that is not possible.
    fn remove_formatting(&self, payload: &mut Payload) -> bool {
        let plain = match payload.unsent_parts.front() {
            Some(Part::Text(text)) if !text.spans.is_empty() => text.to_plain(),
            _ => return false,
        };
        let parts: Vec<_> = match payload.edit_target {
            None => self.executor.split_text(&plain, payload.reserved_length).collect(),
            Some(_) if self.executor.adapter.fits(&plain) => vec![plain],
            Some(_) => return false,
        };
        if parts.is_empty() {
            return false;
        }
        payload.unsent_parts.pop_front();
        parts.into_iter().rev().for_each(|part| payload.unsent_parts.push_front(Part::Text(part)));
        true
    }

    /// Retries until the store accepts the result, because the part would otherwise be sent again.
    async fn record_part(&self, chat: &AuthorizedChat, message: &mut Transmission, message_id: String) {
        message.attempts = Attempts::default();
        let (payload, address) = (&mut message.payload, chat.address());
        let text = payload.unsent_parts.pop_front().map(|part| part.to_text()).unwrap_or_default();
        payload.sent_count += 1;
        let (is_last, is_new) = (payload.unsent_parts.is_empty(), payload.edit_target.is_none());
        let (is_reply, author) = (payload.source == MessageSource::Model, &payload.author);
        let is_routed = payload.source != MessageSource::Receiver || payload.origin.is_some();
        let record = (is_routed && (is_new || is_reply)).then(|| SentMessage {
            chat: address.chat.clone(),
            chat_address: address.to_string(),
            message: message_id.clone(),
            session: author.session,
            project: author.project.clone(),
            is_reply,
            at: self.executor.adapter.clock().now(),
            text: text.to_plain().text,
            relay_origin: payload.origin,
        });
        let last_answered = author.last_sent.filter(|_| is_reply && is_new && payload.origin.is_none());
        let prompt_message = payload.prompt_id.filter(|_| is_last && is_new).map(|prompt_id| {
            let stored = PromptMessage { address: address.clone(), message_id: message_id.clone(), text };
            (prompt_id, serde_json::to_string(&stored).unwrap_or_default())
        });
        let part = SentPart {
            chat_address: address.to_string(),
            message_id,
            remaining_payload: (!is_last).then(|| payload.to_json()),
            warning: (is_last && payload.may_be_duplicated).then_some(DUPLICATE_WARNING),
            record,
            answered: last_answered.map(|last_sent| (author.session, last_sent)),
            prompt_message,
        };
        let (outbox, mut backoff) = (self.executor.store.outbox(), Backoff::for_local_errors());
        while let Err(error) = outbox.record_sent_part(message.id, part.clone(), self.limits).await {
            self.health.report(HealthComponent::Outbox, format!("a message was sent but not yet recorded: {error}"));
            backoff.sleep().await;
        }
        self.health.clear(HealthComponent::Outbox);
    }

    /// Also notifies the chat of a failed reply if no tool call is waiting for the result.
    async fn record_failure(&self, message: &Transmission, error: &AdapterError) -> Result<(), StoreError> {
        let (outbox, payload) = (self.executor.store.outbox(), &message.payload);
        let outcome = if let AdapterError::Indeterminate(_) = error { "may or may not have arrived" } else { "failed" };
        let excerpt = sanitize_line(&payload.unsent_parts[0].to_text().text, 40);
        let reason = format!(
            "Part {} of {}, which starts {excerpt:?}, {outcome}: {error}",
            payload.sent_count + 1,
            payload.sent_count + payload.unsent_parts.len()
        );
        tracing::warn!("A message to chat {:?} {outcome}: {error}", message.chat);
        let is_late = Timestamp::now().duration_since(message.queued_at) >= RESULT_TIMEOUT;
        let is_unawaited_reply = payload.edit_target.is_none() && payload.author.last_sent.is_none();
        if payload.source == MessageSource::Model && (is_late || is_unawaited_reply) {
            let text = format!("A reply was not sent completely. {}", sanitize_line(&reason, 400));
            let notice = OutgoingMessage::from_receiver(text).with_dedup_key(format!("failure/{}", message.id));
            outbox.insert_message(build_notice_row(payload.recipient.clone(), &notice), self.limits).await?;
        }
        outbox.set_status(message.id, OutboxStatus::Failed, reason).await
    }
}
