//! The interface for sending: durable messages through the outbox, and progress updates directly.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use crate::channel::Context;
use crate::channel::host::HostHandle;
use crate::chat::access::authorize::AuthorizedChat;
use crate::chat::access::source::AccessSource;
use crate::chat::adapter::{Action, Adapter};
use crate::chat::http::retry::{retry_idempotent, retry_request};
use crate::chat::markdown::{RichText, Style};
use crate::chat::model::address::ChatAddress;
use crate::chat::model::button::Button;
use crate::chat::model::error::AdapterError;
use crate::chat::model::profile::Profile;
use crate::chat::outbound::background::BackgroundTasks;
use crate::chat::outbound::executor::ActionExecutor;
use crate::chat::outbound::files::OutboxFiles;
use crate::chat::outbound::message::{MessageSource, OutgoingMessage, Recipient};
use crate::chat::outbound::origin::{format_heading, split_origin};
use crate::chat::outbound::payload::{Author, build_row};
use crate::chat::outbound::rate_limit::RateLimiter;
use crate::chat::outbound::worker::{OutboxWorker, RESULT_TIMEOUT};
use crate::chat::transfer::upload::Upload;
use crate::model::ids::{OutboxId, RelayOriginId, SequenceNumber};
use crate::model::time::Timestamp;
use crate::state::get_project_dir;
use crate::store::QueueStore;
use crate::store::error::StoreError;
use crate::store::outbox::{OutboxStatus, SendReport};
use crate::store::sent_messages::SentMessage;
use crate::sys::random;

/// A longer reply is sent as a file.
const MAX_REPLY_PARTS: usize = 10;
/// All pairing codes share one rate limit, so that unpaired senders cannot exhaust the bot's quota.
const PAIRING_SEND_INTERVAL: Duration = Duration::from_millis(100);
/// The retry delay of a progress update while its chat has a queued message.
const PROGRESS_RETRY_DELAY: Duration = Duration::from_millis(250);

pub struct MessageSender {
    worker: Arc<OutboxWorker>,
    store: QueueStore,
    host: HostHandle,
    last_sent_sequence: watch::Receiver<SequenceNumber>,
    project: String,
    /// Granted in FIFO order, so that messages are stored in the order of the calls.
    enqueue_lock: Mutex<()>,
    pairing_rate_limiter: RateLimiter,
    tasks: BackgroundTasks,
}

impl MessageSender {
    pub fn new(
        profile: &'static Profile,
        adapter: Arc<dyn Adapter>,
        access: Arc<AccessSource>,
        context: &Context,
    ) -> Self {
        let (state, store) = (context.state.clone(), context.store.clone());
        let worker = OutboxWorker {
            files: OutboxFiles::new(&state),
            executor: ActionExecutor { profile, adapter, access, state, store: store.clone() },
            limits: context.limits,
            health: context.health.clone(),
            process_id: context.process,
            start_time: Timestamp::now(),
            rate_limiter: RateLimiter::default(),
            active_chats: Default::default(),
            requests_in_flight: Default::default(),
        };
        Self {
            worker: Arc::new(worker),
            store,
            host: context.host.clone(),
            last_sent_sequence: context.last_sent_sequence.subscribe(),
            project: get_project_dir().to_string_lossy().into_owned(),
            enqueue_lock: Mutex::default(),
            pairing_rate_limiter: RateLimiter::default(),
            tasks: BackgroundTasks::default(),
        }
    }

    pub fn tasks(&self) -> &BackgroundTasks {
        &self.tasks
    }

    /// Sends the queued messages. Must run in every process that enqueues one.
    pub async fn run_outbox(&self) -> Infallible {
        self.worker.run().await
    }

    /// For shutdown: waits until the results of the requests in flight are stored, and blocks further requests.
    pub async fn wait_until_idle(&self) {
        std::mem::forget(self.worker.requests_in_flight.write().await);
    }

    pub async fn authorize_chat(&self, address: &ChatAddress) -> Result<AuthorizedChat> {
        let address = split_origin(address).0;
        Ok(retry_idempotent(|| self.worker.executor.authorize_chat(&address)).await?)
    }

    /// Executes an action that creates no message, and is therefore safe to repeat.
    pub async fn execute_idempotent(&self, chat: &AuthorizedChat, action: &Action<'_>) -> Result<(), AdapterError> {
        retry_idempotent(|| self.worker.executor.execute_action(chat, action)).await.map(drop)
    }

    /// Splits `text` into parts that each leave `reserved_length` characters free.
    pub fn split_text<'a>(&'a self, text: &'a RichText, reserved_length: usize) -> impl Iterator<Item = RichText> + 'a {
        self.worker.executor.split_text(text, reserved_length)
    }

    /// Returns once `message` is stored. It is authorized when it is sent.
    pub async fn enqueue_message(&self, recipient: impl Into<Recipient>, message: OutgoingMessage) -> Result<OutboxId> {
        self.store_message(recipient.into(), message).await
    }

    /// Enqueues the final text of a turn.
    pub async fn enqueue_answer(&self, address: ChatAddress, markdown: &str, dedup_key: String) -> Result<OutboxId> {
        let mut message = OutgoingMessage::new(MessageSource::Model, parse_markdown(markdown));
        self.attach_text_if_too_long(&mut message, "reply.md", markdown)?;
        self.enqueue_message(address, message.with_dedup_key(dedup_key)).await
    }

    /// Replaces the text of `message` with a file that contains `source_text`, if it would take too many messages.
    /// Returns whether it did.
    pub fn attach_text_if_too_long(
        &self,
        message: &mut OutgoingMessage,
        name: &str,
        source_text: &str,
    ) -> Result<bool> {
        let is_too_long = self.split_text(&message.text, 0).nth(MAX_REPLY_PARTS).is_some();
        if is_too_long {
            message
                .files
                .insert(0, Upload::from_text(name, source_text).context("failed to write the reply to a file")?);
            message.text = RichText::default();
        }
        Ok(is_too_long)
    }

    async fn store_message(&self, recipient: Recipient, mut message: OutgoingMessage) -> Result<OutboxId> {
        let OutboxWorker { executor, files, limits, process_id, .. } = &*self.worker;
        let _order = self.enqueue_lock.lock().await;
        if let Recipient::Chat(address) = &recipient {
            message.origin = split_origin(address).1.or(message.origin);
        }
        let text = self.add_heading(std::mem::take(&mut message.text), message.source, message.origin).await?;
        let text_parts = if message.edit_target.is_some() {
            ensure!(
                executor.adapter.fits(&text),
                "the text doesn't fit in one message (at most {} characters). Send it with reply",
                executor.profile.max_text_length
            );
            vec![text]
        } else {
            self.split_text(&text, message.reserved_length).collect()
        };
        ensure!(!text_parts.is_empty() || !message.files.is_empty(), "a message needs a text or a file");
        let is_direct_reply = !self.host.supports_extension() && message.origin.is_none();
        let last_sent = is_direct_reply.then(|| *self.last_sent_sequence.borrow());
        let author = Author { session: *process_id, project: self.project.clone(), last_sent };
        let row = build_row(recipient, &message, text_parts, author);
        if !message.files.is_empty() {
            let result = files.save_files(&row.nonce, message.files).await;
            result.inspect_err(|_| files.delete_files(&row.nonce)).context("failed to copy a file to the outbox")?;
        }
        Ok(self.store.outbox().insert_message(row, *limits).await?)
    }

    /// Prefixes `text` with the heading of `origin`, or else with this session's name if several sessions are running.
    async fn add_heading(
        &self,
        text: RichText,
        source: MessageSource,
        origin: Option<RelayOriginId>,
    ) -> Result<RichText, StoreError> {
        if let Some(id) = origin {
            let Some(stored) = self.store.relay_origins().find_origin(id).await? else { return Ok(text) };
            let separator = if text.text.is_empty() { "" } else { "\n\n" };
            return Ok(format_heading(&stored.source.origin).join(separator, text));
        }
        if source == MessageSource::Receiver || text.text.is_empty() {
            return Ok(text);
        }
        let sessions = self.store.queue().list_sessions().await?;
        let session = sessions.iter().find(|session| session.id == self.worker.process_id && sessions.len() > 1);
        let Some(prefix) = session.map(|session| format!("[{}]", session.name)) else { return Ok(text) };
        if text.spans.first().is_none_or(|span| span.style != Style::Native) {
            return Ok(RichText::styled(prefix, Style::Bold).join("\n", text));
        }
        // The platform parses the whole message as native markup, so the prefix must be escaped.
        let escaped: String =
            prefix.chars().flat_map(|c| c.is_ascii_punctuation().then_some('\\').into_iter().chain([c])).collect();
        Ok(RichText::styled(format!("{escaped}\n{}", text.text), Style::Native))
    }

    /// Waits until the message `id` is no longer queued.
    pub(crate) async fn wait_for_result(&self, id: OutboxId) -> Result<SendReport> {
        let mut changes = self.store.subscribe_to_changes();
        loop {
            let report = self.get_report(id).await?;
            if report.status != OutboxStatus::Queued {
                return Ok(report);
            }
            changes.changed().await;
        }
    }

    /// Like [`Self::wait_for_result`], but reports the message as queued after a few seconds.
    pub(crate) async fn wait_for_result_with_timeout(&self, id: OutboxId) -> Result<SendReport> {
        match timeout(RESULT_TIMEOUT, self.wait_for_result(id)).await {
            Ok(result) => result,
            Err(_) => self.get_report(id).await,
        }
    }

    pub(crate) async fn get_report(&self, id: OutboxId) -> Result<SendReport> {
        self.store.outbox().get_report(id).await?.context("the message is no longer in the log")
    }

    /// Enqueues `message` in the background.
    pub fn send_notice(self: &Arc<Self>, address: ChatAddress, message: OutgoingMessage) {
        let sender = self.clone();
        self.tasks.spawn(async move { sender.enqueue_message(address, message).await.map(drop) });
    }

    pub fn send_session_notice(self: &Arc<Self>, addresses: impl IntoIterator<Item = ChatAddress>, text: &str) {
        for address in addresses {
            self.send_notice(address, OutgoingMessage::new(MessageSource::Session, RichText::literal(text)));
        }
    }

    /// Sends `text` in the background to a chat that is authorized only for pairing. It is not stored, because the
    /// sender's next message repeats it.
    pub fn send_pairing_code(self: &Arc<Self>, chat: AuthorizedChat, text: RichText) {
        let sender = self.clone();
        self.tasks.spawn(async move {
            let adapter = &sender.worker.executor.adapter;
            sender.pairing_rate_limiter.wait_for_slot("", PAIRING_SEND_INTERVAL).await;
            ensure!(adapter.fits(&text), "the pairing code doesn't fit in one message");
            let nonce = random::generate_hex::<10>();
            let action = Action::Send { text: &text, reply_to: None, buttons: &[], nonce: &nonce };
            Ok(retry_request(false, || adapter.execute_action(&chat, &action)).await.map(drop)?)
        });
    }

    /// Makes one attempt to send a status message, or to edit the one with `message_id`. Returns its ID.
    pub async fn send_progress(
        &self,
        address: &ChatAddress,
        message_id: Option<&str>,
        text: &RichText,
        buttons: &[Button],
    ) -> Result<String, AdapterError> {
        let (executor, (address, origin)) = (&self.worker.executor, split_origin(address));
        let text = &self.add_heading(text.clone(), MessageSource::Session, origin).await?;
        if !executor.adapter.fits(text) {
            return Err(AdapterError::Rejected("the status text doesn't fit in one message".into()));
        }
        let chat = self.authorize_progress(&address).await?;
        if let Some(message_id) = message_id {
            executor.execute_action(&chat, &Action::Edit { message_id, text, buttons }).await?;
            return Ok(message_id.to_owned());
        }
        let (thread_root, nonce) = (executor.find_thread_root(&chat, origin).await?, random::generate_hex::<10>());
        let action = Action::Send { text, reply_to: thread_root.as_deref(), buttons, nonce: &nonce };
        let message_id = executor.execute_action(&chat, &action).await?.unwrap_or_default();
        let record = SentMessage {
            chat: chat.address().chat.clone(),
            chat_address: chat.address().to_string(),
            message: message_id.clone(),
            session: self.worker.process_id,
            project: self.project.clone(),
            is_reply: false,
            at: executor.adapter.clock().now(),
            text: String::new(),
            relay_origin: origin,
        };
        if let Err(error) = self.store.sent_messages().record_message(record, self.worker.limits).await {
            tracing::warn!("A status message was sent but not recorded: {error}");
        }
        Ok(message_id)
    }

    /// Makes one attempt of an action that only shows progress.
    pub async fn execute_progress_action(
        &self,
        address: &ChatAddress,
        action: &Action<'_>,
    ) -> Result<Option<String>, AdapterError> {
        let chat = self.authorize_progress(&split_origin(address).0).await?;
        self.worker.executor.execute_action(&chat, action).await
    }

    /// Progress shares the platform's rate limit with the outbox, which has priority.
    async fn authorize_progress(&self, address: &ChatAddress) -> Result<AuthorizedChat, AdapterError> {
        if self.worker.active_chats.lock().contains(&address.chat) {
            return Err(AdapterError::RateLimited(PROGRESS_RETRY_DELAY));
        }
        self.worker.executor.authorize_chat(address).await
    }
}

/// Markup without content, such as a lone `#`, is kept literally.
pub fn parse_markdown(markdown: &str) -> RichText {
    Some(RichText::from_markdown(markdown))
        .filter(|parsed| !parsed.text.trim().is_empty())
        .unwrap_or_else(|| RichText::literal(markdown))
}
