//! Shows that a session has received a message: an acknowledgement reaction, and a typing indicator until the reply.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::channel::Context;
use crate::chat::access::source::AccessSource;
use crate::chat::adapter::{Action, Adapter};
use crate::chat::http::retry::retry_idempotent;
use crate::chat::model::address::ChatAddress;
use crate::chat::model::error::AdapterError;
use crate::chat::model::profile::Profile;
use crate::chat::outbound::executor::ActionExecutor;
use crate::chat::outbound::sender::MessageSender;
use crate::store::records::StoredEvent;
use crate::sys::backoff::Backoff;

/// Ends the indicator if the session never replies.
const TYPING_TIMEOUT: Duration = Duration::from_secs(300);

pub struct TypingIndicators {
    executor: ActionExecutor,
    sender: Arc<MessageSender>,
    /// Dropping a chat's entry stops its indicator.
    active_chats: Mutex<HashMap<ChatAddress, oneshot::Sender<()>>>,
    /// Each indicator's task holds a receiver.
    running_tasks: watch::Sender<()>,
}

impl TypingIndicators {
    pub fn new(
        profile: &'static Profile,
        adapter: Arc<dyn Adapter>,
        access: Arc<AccessSource>,
        sender: Arc<MessageSender>,
        context: &Context,
    ) -> Self {
        let (state, store) = (context.state.clone(), context.store.clone());
        let executor = ActionExecutor { profile, adapter, access, state, store };
        Self { executor, sender, active_chats: Mutex::default(), running_tasks: watch::Sender::default() }
    }

    pub fn acknowledge_event(self: &Arc<Self>, event: &StoredEvent) {
        let is_reaction = event.meta.get("kind") == Some("reaction");
        let (Some(chat_id), Some(message_id), false) = (&event.chat, &event.message, is_reaction) else { return };
        let address = ChatAddress::parse(chat_id);
        let emoji = self.executor.access.get_rules().ok().and_then(|access| access.ack_reaction.clone());
        if let Some(emoji) = emoji.filter(|emoji| !emoji.is_empty()) {
            let (sender, address, message_id) = (self.sender.clone(), address.clone(), message_id.clone());
            self.sender.tasks().spawn(async move {
                let action = Action::React { message_id: &message_id, emoji: &emoji };
                Ok(sender.execute_idempotent(&sender.authorize_chat(&address).await?, &action).await?)
            });
        }
        let mut active_chats = self.active_chats.lock();
        active_chats.retain(|_, stop_sender| !stop_sender.is_closed());
        if !active_chats.contains_key(&address) {
            let (stop_sender, stop_receiver) = oneshot::channel();
            active_chats.insert(address.clone(), stop_sender);
            let (indicators, message_id, running) = (self.clone(), message_id.clone(), self.running_tasks.subscribe());
            tokio::spawn(async move {
                indicators.run_indicator(address, message_id, stop_receiver).await;
                drop(running);
            });
        }
    }

    pub fn stop_indicator(&self, address: &ChatAddress) {
        self.active_chats.lock().remove(address);
    }

    /// For shutdown: removes this process's indicators.
    pub async fn clear_indicators(&self) {
        self.active_chats.lock().clear();
        if self.is_persistent() {
            self.running_tasks.closed().await;
        }
    }

    /// Runs in the receiver: removes the indicators of processes that exited without doing so.
    pub async fn remove_orphaned_indicators(&self) -> Infallible {
        if !self.is_persistent() {
            std::future::pending::<()>().await;
        }
        let store = &self.executor.store;
        let mut changes = store.subscribe_to_changes();
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
        loop {
            let remove_all = async {
                let orphans = store.typing_indicators().list_orphaned().await?.into_iter();
                let removals = orphans.map(|(chat_id, id)| self.remove_indicator(ChatAddress::parse(&chat_id), id));
                join_all(removals).await.into_iter().collect::<Result<(), AdapterError>>()
            };
            if remove_all.await.is_ok() { changes.changed().await } else { backoff.sleep().await }
        }
    }

    /// An indicator that needs no renewal, such as a reaction, stays until it is removed.
    fn is_persistent(&self) -> bool {
        self.executor.profile.typing_interval >= TYPING_TIMEOUT
    }

    async fn run_indicator(&self, address: ChatAddress, message_id: String, mut stop: oneshot::Receiver<()>) {
        let Ok(chat) = self.sender.authorize_chat(&address).await else { return };
        let records = self.executor.store.typing_indicators();
        if self.is_persistent() && records.insert_indicator(address.to_string(), message_id.clone()).await.is_err() {
            return;
        }
        let (deadline, renewal_interval) = (Instant::now() + TYPING_TIMEOUT, self.executor.profile.typing_interval);
        // A request is never cancelled, because it could then set the indicator after its removal.
        while Instant::now() < deadline && stop.try_recv() == Err(TryRecvError::Empty) {
            let action = Action::Typing { message_id: &message_id, is_active: true };
            let delay = match self.executor.execute_action(&chat, &action).await {
                Err(AdapterError::RateLimited(delay)) => delay.max(renewal_interval),
                Err(AdapterError::Rejected(_) | AdapterError::Fatal(_) | AdapterError::ChatMigrated(_)) => break,
                _ => renewal_interval,
            };
            if timeout(delay, &mut stop).await.is_ok() {
                break;
            }
        }
        drop(stop);
        // After a failure the record remains, and the receiver retries once this process has exited.
        let _ = self.remove_indicator(address, message_id).await;
    }

    async fn remove_indicator(&self, address: ChatAddress, message_id: String) -> Result<(), AdapterError> {
        let action = Action::Typing { message_id: &message_id, is_active: false };
        let remove =
            async || self.executor.execute_action(&self.executor.authorize_chat(&address).await?, &action).await;
        match retry_idempotent(&remove).await {
            Ok(_) | Err(AdapterError::Rejected(_)) if self.is_persistent() => {
                Ok(self.executor.store.typing_indicators().delete_indicator(address.to_string(), message_id).await?)
            }
            result => result.map(drop),
        }
    }
}
