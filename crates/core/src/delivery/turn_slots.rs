//! Flow control under the `sluice/host` extension: an event occupies a slot from its delivery until its turn ends.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::model::ids::EventId;
use crate::store::records::StoredEvent;
use crate::sys::backoff::Backoff;

#[derive(Clone)]
pub(crate) struct TurnSlots {
    /// The chat of each event that occupies a slot. Subscribers are notified only when a slot is released.
    chats: watch::Sender<HashMap<EventId, Option<String>>>,
    /// The delay before an event is sent again after its agent failed to start.
    retry_backoff: Arc<Mutex<Backoff>>,
}

impl Default for TurnSlots {
    fn default() -> Self {
        let retry_backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
        Self { chats: watch::Sender::default(), retry_backoff: Arc::new(Mutex::new(retry_backoff)) }
    }
}

impl TurnSlots {
    pub(super) fn list_busy_chats(&self) -> HashSet<Option<String>> {
        self.chats.borrow().values().cloned().collect()
    }

    pub(super) fn acquire_slots(&self, events: &[StoredEvent]) {
        self.chats.send_if_modified(|chats| {
            chats.extend(events.iter().map(|event| (event.id, event.chat.clone())));
            false
        });
    }

    pub(super) fn subscribe_to_releases(&self) -> watch::Receiver<HashMap<EventId, Option<String>>> {
        self.chats.subscribe()
    }

    pub fn release_slot(&self, event: EventId) {
        self.chats.send_modify(|chats| _ = chats.remove(&event));
    }

    /// For an event that is still queued, and is therefore sent again after the release.
    pub fn release_slot_after_backoff(&self, event: EventId) {
        let (slots, delay) = (self.clone(), self.retry_backoff.lock().next_delay());
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            slots.release_slot(event);
        });
    }

    pub fn reset_backoff(&self) {
        self.retry_backoff.lock().reset();
    }
}
