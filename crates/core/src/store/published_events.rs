//! The events that sessions publish for subscribers to fetch, on a channel that cannot push replies.

use rusqlite::{Row, params};

use crate::model::ids::{EventId, PublishedEventId};
use crate::state::limits::Limits;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::Result;

#[derive(Debug)]
pub struct PublishedEvent {
    pub id: PublishedEventId,
    /// The owner of the event's chat at the time of publication.
    pub audience: Option<String>,
    pub kind: String,
    pub data: String,
}

define_handle!(QueueStore::published_events -> PublishedEvents);

impl PublishedEvents<'_> {
    /// Has no effect if an event was already published with `dedup_key`.
    pub async fn publish_event(
        self,
        limits: Limits,
        audience: Option<String>,
        kind: &'static str,
        data: String,
        dedup_key: Option<String>,
    ) -> Result<()> {
        let publish = move |tx: &mut Tx| {
            if let Some(key) = dedup_key
                && !tx.insert_dedup_key(self.queue, &key, EventId::default())?
            {
                return Ok(());
            }
            tx.should_notify = true;
            let insert =
                "INSERT INTO published_events (queue, audience, kind, at, data) VALUES (?, ?, ?, ?, ?) RETURNING id";
            let id: PublishedEventId = tx.query_value(insert, params![self.queue, audience, kind, tx.now, data])?;
            tx.execute("DELETE FROM published_events WHERE id <= ? - max(?, 1)", params![id, limits.log_events])
        };
        self.store.write(publish).await
    }

    /// Returns the highest ID that was ever allocated, in any queue.
    pub async fn get_last_id(self) -> Result<PublishedEventId> {
        let query = "SELECT seq FROM sqlite_sequence WHERE name = 'published_events'";
        self.store.read(move |tx| tx.query_optional(query, []).map(Option::unwrap_or_default)).await
    }

    /// Returns the next events in order.
    pub async fn get_page(self, after: PublishedEventId) -> Result<Vec<PublishedEvent>> {
        let query =
            "SELECT id, audience, kind, data FROM published_events WHERE queue = ? AND id > ? ORDER BY id LIMIT 32";
        let map_row = |row: &Row| {
            let (id, audience, kind, data) = row.try_into()?;
            Ok(PublishedEvent { id, audience, kind, data })
        };
        self.store.read(move |tx| tx.query_rows(query, params![self.queue, after], map_row)).await
    }
}
