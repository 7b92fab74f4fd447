//! Notifies users of pairings, access changes, ended prompts, and messages that are unrouted, expired or unconfirmed.
//! The task wakes when the store changes or a known deadline passes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::chat::access::pairing::take_pairing_confirmations;
use crate::chat::access::source::AccessSource;
use crate::chat::model::address::ChatAddress;
use crate::chat::notifications::access_changes::AccessMonitor;
use crate::chat::notifications::format::NoticeFormatter;
use crate::chat::outbound::message::{OutgoingMessage, Recipient};
use crate::chat::outbound::payload::build_notice_row;
use crate::chat::outbound::sender::MessageSender;
use crate::chat::outbound::typing::TypingIndicators;
use crate::chat::prompts::response::ResponseHandler;
use crate::model::time::Timestamp;
use crate::state::StateDir;
use crate::state::access_file::wait_for_save;
use crate::store::QueueStore;
use crate::store::notifications::Notice;
use crate::sys::backoff::Backoff;

const MIN_DELAY: Duration = Duration::from_millis(50);

pub struct Notifier {
    pub access: Arc<AccessSource>,
    pub monitor: Arc<AccessMonitor>,
    pub sender: Arc<MessageSender>,
    pub typing: Arc<TypingIndicators>,
    pub responses: Arc<ResponseHandler>,
    pub state: StateDir,
    pub store: QueueStore,
    pub command_prefix: char,
    pub max_age: Duration,
    /// A delivered message is reported as unconfirmed after this time without session activity.
    pub activity_timeout: Duration,
}

impl Notifier {
    pub async fn run(&self) -> Infallible {
        tokio::select! {
            never = self.watch_store() => never,
            never = self.typing.remove_orphaned_indicators() => never,
        }
    }

    async fn watch_store(&self) -> Infallible {
        let (mut changes, mut backoff) = (self.store.subscribe_to_changes(), Backoff::for_local_errors());
        loop {
            let delay = match self.enqueue_pending_notices().await {
                Ok(deadline) => deadline.map(|deadline| deadline.duration_since(Timestamp::now()).max(MIN_DELAY)),
                Err(_) => Some(backoff.next_delay()),
            };
            tokio::select! {
                () = changes.changed() => {}
                () = tokio::time::sleep(delay.unwrap_or_default()), if delay.is_some() => {}
            }
        }
    }

    /// Returns the next deadline.
    async fn enqueue_pending_notices(&self) -> Result<Option<Timestamp>> {
        wait_for_save(&self.state).await;
        self.monitor.refresh_snapshot().await?;
        // Refreshes the handler's cache, so that the next message does not wait for this query.
        self.responses.list_open_questions().await?;
        for user_id in take_pairing_confirmations(&self.state, &*self.access.get_rules()?) {
            let notice = OutgoingMessage::from_receiver("Paired. What you write here now goes to Claude Code.");
            self.sender.enqueue_message(Recipient::User(user_id), notice).await?;
        }
        let Self { command_prefix, max_age, activity_timeout, .. } = *self;
        let formatter = NoticeFormatter { command_prefix, max_age, activity_timeout };
        let build_row = move |chat_id: &str, notice: Notice| {
            build_notice_row(ChatAddress::parse(chat_id).into(), &formatter.format_notice(notice))
        };
        let pending = self.store.notifications().enqueue_due_notices(activity_timeout, build_row).await?;
        pending.unconfirmed_chats.iter().for_each(|chat_id| self.typing.stop_indicator(&ChatAddress::parse(chat_id)));
        for prompt in pending.ended_prompts {
            if let Err(error) = self.responses.close_prompt(prompt).await {
                tracing::warn!("Failed to remove the buttons of a closed prompt: {error:#}");
            }
        }
        Ok(pending.deadline)
    }
}
