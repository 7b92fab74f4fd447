//! Sends a turn's progress to its chat: a status message that is edited in place, and a preview of the answer.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::chat::access::source::AccessSource;
use crate::chat::adapter::{Action, Adapter};
use crate::chat::markdown::RichText;
use crate::chat::model::address::ChatAddress;
use crate::chat::model::button::{Button, ButtonAction};
use crate::chat::model::error::AdapterError;
use crate::chat::model::profile::Profile;
use crate::chat::outbound::message::OutgoingMessage;
use crate::chat::outbound::sender::MessageSender;
use crate::chat::turns::progress::state::{Progress, format_tail};
use crate::model::ids::ProcessId;
use crate::store::QueueStore;
use crate::store::progress_messages::ProgressMessage;

/// How often unchanged progress is sent again, to advance the elapsed time and to keep a stream from expiring. Also the
/// delay after an error.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);
/// How much of the answer the status message shows, in a chat that has no streams.
const MAX_PREVIEW_BYTES: usize = 900;

pub struct ProgressDisplay {
    pub profile: &'static Profile,
    pub adapter: Arc<dyn Adapter>,
    pub access: Arc<AccessSource>,
    pub sender: Arc<MessageSender>,
    pub store: QueueStore,
    pub session_id: ProcessId,
    /// A shorter turn shows nothing.
    pub start_delay: Duration,
    /// All turns share it, because a platform may limit edits across chats.
    pub next_update_time: Mutex<Instant>,
}

impl ProgressDisplay {
    /// Returns when the turn has ended and its messages are closed.
    pub(super) async fn show_turn(&self, address: ChatAddress, turn_key: String, progress: watch::Receiver<Progress>) {
        let stop = ButtonAction::Stop { session_id: self.session_id, turn_key };
        let mut turn = TurnDisplay {
            display: self,
            buttons: vec![Button::new("Stop", &stop)],
            can_stream: self.adapter.supports_streaming(&address),
            address,
            progress,
            started_at: Instant::now(),
            is_room: true,
            status: None,
            stream: None,
        };
        turn.send_updates().await;
        if let Err(error) = turn.close_messages().await {
            tracing::warn!("Failed to close the progress messages of chat {}: {error:#}", turn.address);
        }
    }

    /// Replaces a status message with `summary`, through the outbox.
    pub async fn close_status(&self, message: ProgressMessage, summary: String) -> Result<()> {
        let edit = OutgoingMessage::from_receiver(summary).with_edit_target(message.id.clone());
        self.sender.enqueue_message(ChatAddress::parse(&message.chat_address), edit).await?;
        Ok(self.store.progress_messages().delete_message(message).await?)
    }

    /// Removes a stream from its chat. Retries while the error is temporary.
    pub async fn close_stream(&self, message: ProgressMessage) -> Result<()> {
        let address = ChatAddress::parse(&message.chat_address);
        loop {
            match self.sender.execute_progress_action(&address, &Action::EndStream { stream_id: &message.id }).await {
                Err(AdapterError::RateLimited(delay)) => sleep(delay).await,
                Err(AdapterError::Transient(_) | AdapterError::Indeterminate(_)) => sleep(REFRESH_INTERVAL).await,
                _ => return Ok(self.store.progress_messages().delete_message(message).await?),
            }
        }
    }

    async fn wait_for_rate_limit(&self, is_room: bool) {
        let (direct_interval, room_interval) = self.profile.edit_interval;
        let mut next_update_time = self.next_update_time.lock().await;
        sleep_until(*next_update_time).await;
        *next_update_time = Instant::now() + if is_room { room_interval } else { direct_interval };
    }
}

/// What one turn currently shows.
struct TurnDisplay<'a> {
    display: &'a ProgressDisplay,
    address: ChatAddress,
    buttons: Vec<Button>,
    progress: watch::Receiver<Progress>,
    started_at: Instant,
    is_room: bool,
    can_stream: bool,
    status: Option<SentUpdate<StatusContent>>,
    /// The content is the length of the streamed text.
    stream: Option<SentUpdate<usize>>,
}

struct SentUpdate<T> {
    message: ProgressMessage,
    content: T,
    sent_at: Instant,
}

/// The steps without the elapsed time, and the length of the previewed text.
type StatusContent = (String, usize);

#[derive(Clone, Copy)]
enum UpdateKind {
    Status,
    Stream,
}

impl TurnDisplay<'_> {
    async fn send_updates(&mut self) {
        let (mut delay, mut progress) = (self.display.start_delay, self.progress.clone());
        loop {
            // Only the wait is cancelled. A cancelled request could create a message whose ID is never known.
            let kind = tokio::select! {
                biased;
                () = async { drop(progress.wait_for(|progress| progress.outcome.is_some()).await) } => return,
                kind = self.wait_for_update(delay) => kind,
            };
            let result = match kind {
                UpdateKind::Status => self.update_status().await,
                UpdateKind::Stream => self.update_stream().await,
            };
            delay = match (result, kind) {
                (Ok(()), _) => Duration::ZERO,
                (Err(AdapterError::RateLimited(delay)), _) => delay,
                // The status message may exist, and a retry would add a second one.
                (Err(AdapterError::Indeterminate(_)), UpdateKind::Status) if self.status.is_none() => return,
                (Err(error), UpdateKind::Status) => {
                    tracing::debug!("Failed to update the status message of chat {}: {error}", self.address);
                    REFRESH_INTERVAL
                }
                (Err(error), UpdateKind::Stream) => {
                    tracing::debug!("Streaming to chat {} falls back to edits: {error}", self.address);
                    self.can_stream = false;
                    Duration::ZERO
                }
            };
        }
    }

    async fn wait_for_update(&mut self, delay: Duration) -> UpdateKind {
        sleep(delay).await;
        loop {
            if self.find_due_update().is_none() {
                let _ = timeout(REFRESH_INTERVAL / 2, self.progress.changed()).await;
                continue;
            }
            if self.status.is_none() {
                let chat = self.display.sender.authorize_chat(&self.address.without_thread()).await;
                self.is_room = chat.map_or(true, |chat| chat.scope().room().is_some());
            }
            self.display.wait_for_rate_limit(self.is_room).await;
            if let Some(kind) = self.find_due_update() {
                return kind;
            }
        }
    }

    fn find_due_update(&self) -> Option<UpdateKind> {
        self.display.access.get_rules().ok().filter(|access| access.shows_progress())?;
        let Some(status) = &self.status else {
            // A status message that follows the answer would announce work that is already done.
            return (!self.progress.borrow().is_answered).then_some(UpdateKind::Status);
        };
        let is_status_due = status.content != self.get_status_content() || status.sent_at.elapsed() >= REFRESH_INTERVAL;
        let text_length = self.progress.borrow().text.trim_end().len();
        let is_stream_due = self.can_stream
            && self.stream.as_ref().map_or(text_length > 0, |stream| {
                stream.content != text_length || stream.sent_at.elapsed() >= REFRESH_INTERVAL
            });
        // If both are due, they alternate.
        let is_stream_older = self.stream.as_ref().is_none_or(|stream| stream.sent_at < status.sent_at);
        if is_stream_due && (is_stream_older || !is_status_due) {
            Some(UpdateKind::Stream)
        } else {
            is_status_due.then_some(UpdateKind::Status)
        }
    }

    fn get_status_content(&self) -> StatusContent {
        let progress = self.progress.borrow();
        let preview_length = if self.can_stream { 0 } else { progress.text.trim_end().len() };
        (progress.format_status(Duration::ZERO, self.is_room).text, preview_length)
    }

    fn format_status(&self) -> RichText {
        let progress = self.progress.borrow();
        let mut text = progress.format_status(self.started_at.elapsed(), self.is_room);
        if !self.can_stream && !progress.text.trim().is_empty() {
            text = text.join("\n\n", format_tail(&progress.text, MAX_PREVIEW_BYTES));
        }
        self.display.sender.split_text(&text, 0).next().unwrap_or_default()
    }

    async fn update_status(&mut self) -> Result<(), AdapterError> {
        let (content, text) = (self.get_status_content(), self.format_status());
        let previous = self.status.as_ref().map(|status| status.message.clone());
        let previous_id = previous.as_ref().map(|message| &*message.id);
        let id = self.display.sender.send_progress(&self.address, previous_id, &text, &self.buttons).await?;
        let message = match previous {
            Some(message) => message,
            None => self.record_message(id, false).await,
        };
        self.status = Some(SentUpdate { message, content, sent_at: Instant::now() });
        Ok(())
    }

    async fn update_stream(&mut self) -> Result<(), AdapterError> {
        let events = self.display.store.received_messages().list_recent(self.address.to_string(), 1).await?;
        let user_id = events.first().and_then(|event| event.meta.get("user_id")).unwrap_or_default();
        let markdown = self.progress.borrow().text.trim_end().to_owned();
        let action = Action::Stream {
            stream_id: self.stream.as_ref().map(|stream| &*stream.message.id),
            markdown: &markdown,
            shown_length: self.stream.as_ref().map_or(0, |stream| stream.content),
            user_id,
        };
        let id = self.display.sender.execute_progress_action(&self.address, &action).await?;
        let message = match self.stream.take() {
            Some(stream) => stream.message,
            None => self.record_message(id.unwrap_or_default(), true).await,
        };
        self.stream = Some(SentUpdate { message, content: markdown.len(), sent_at: Instant::now() });
        Ok(())
    }

    /// Stores a new message, so that another process can close it. An error is only logged.
    async fn record_message(&self, id: String, is_stream: bool) -> ProgressMessage {
        let message = ProgressMessage { chat_address: self.address.to_string(), id, is_stream };
        if let Err(error) = self.display.store.progress_messages().insert_message(message.clone()).await {
            tracing::warn!("Failed to record a progress message of chat {}: {error}", self.address);
        }
        message
    }

    async fn close_messages(&mut self) -> Result<()> {
        if let Some(status) = self.status.take() {
            let summary = self.progress.borrow().format_summary(self.started_at.elapsed());
            self.display.close_status(status.message, summary).await?;
        }
        if let Some(stream) = self.stream.take() {
            self.display.close_stream(stream.message).await?;
        }
        Ok(())
    }
}
