//! Finds the event that an agent's output refers to.

use rusqlite::params;

use crate::model::ids::{EventId, SequenceNumber};
use crate::model::time::Timestamp;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::Result;
use crate::store::records::StoredEvent;
use crate::store::sql::sql;

define_handle!(QueueStore::turn_events -> TurnEvents);

impl TurnEvents<'_> {
    /// Returns the newest event of `chat` that a session may have received, up to and including `max_id`.
    pub async fn find_in_chat(self, chat: String, max_id: Option<EventId>) -> Result<Option<StoredEvent>> {
        let condition = sql!("WHERE events.id <= ? AND queue = ? AND chat = ? AND session !=" HELD
                             "AND status NOT IN (" COALESCED "," DISCARDED ") ORDER BY events.id DESC LIMIT 1");
        let (query, max_id) = (format!("{} {condition}", StoredEvent::SELECT), max_id.unwrap_or(EventId(i64::MAX)));
        self.store.read(move |tx| tx.query_row(&query, params![max_id, self.queue, chat], StoredEvent::from_row)).await
    }

    /// Returns the newest event that was written to this session's host, unless its status last changed before `since`.
    pub async fn find_last_sent(self, last_sent: SequenceNumber, since: Timestamp) -> Result<Option<StoredEvent>> {
        let condition = sql!("WHERE queue = ? AND session = ? AND sequence_number <= ? AND changed_at >= ?
                                AND status <=" ANSWERED "ORDER BY events.id DESC LIMIT 1");
        let query = format!("{} {condition}", StoredEvent::SELECT);
        let find = move |tx: &mut Tx| {
            tx.query_row(&query, params![self.queue, tx.process_id, last_sent, since], StoredEvent::from_row)
        };
        self.store.read(find).await
    }
}
