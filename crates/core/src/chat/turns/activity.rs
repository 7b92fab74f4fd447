//! Records the evidence that this session has read the events that were sent to it.

use std::sync::atomic::{AtomicI64, Ordering};

use tokio::sync::watch;

use crate::chat::outbound::background::BackgroundTasks;
use crate::model::ids::{EventId, SequenceNumber};
use crate::store::QueueStore;

/// Writes in the background, so that it never delays a hook or a tool call.
pub struct ActivityRecorder {
    pub store: QueueStore,
    pub tasks: BackgroundTasks,
    pub last_sent_sequence: watch::Receiver<SequenceNumber>,
    /// The value of `last_sent_sequence` at the last recorded activity.
    pub last_recorded_sequence: AtomicI64,
}

impl ActivityRecorder {
    /// Records that the session is responsive.
    pub fn record_activity(&self) {
        let sequence = *self.last_sent_sequence.borrow();
        if self.last_recorded_sequence.swap(sequence.0, Ordering::Relaxed) != sequence.0 {
            let store = self.store.clone();
            self.tasks.spawn(async move { Ok(store.activity().record_activity(sequence).await?) });
        }
    }

    /// Records that the session has read the chat up to `event_id`, or all of it.
    pub fn mark_seen(&self, chat_id: String, event_id: Option<EventId>) {
        let (store, sequence) = (self.store.clone(), *self.last_sent_sequence.borrow());
        self.tasks.spawn(async move {
            Ok(match event_id {
                Some(event_id) => store.activity().mark_seen(chat_id, event_id, sequence).await,
                None => store.activity().mark_chat_seen(chat_id).await,
            }?)
        });
    }
}
