//! Merges the waiting events that share a coalescing key, and holds those that follow a delivery too closely.

use std::convert::Infallible;
use std::time::Duration;

use rusqlite::params;

use crate::event::inbound::Coalescing;
use crate::model::ids::{EventId, ProcessId, QueueId, SequenceNumber};
use crate::model::routing::RouteTarget;
use crate::model::time::Timestamp;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::sql::sql;
use crate::store::sql_types::Json;
use crate::sys::backoff::Backoff;

/// The `session` of a held event.
pub(super) const HELD_SESSION: ProcessId = ProcessId(-1);

pub(super) struct QueuePosition {
    pub session: ProcessId,
    pub sequence_number: SequenceNumber,
    pub coalescing_group: Option<i64>,
}

/// The waiting event that a new one supersedes. The new event takes its position in the queue.
pub(super) struct Carrier {
    id: EventId,
    pub position: QueuePosition,
    pub target: RouteTarget,
    pub bytes: u64,
    /// The number of events that it stands for, including itself.
    pub event_count: u64,
    rank: i64,
}

/// A coalescing key. It is scoped, so that no event can supersede one of another sender or chat.
pub(super) struct GroupKey {
    queue: QueueId,
    key: String,
    min_interval: Duration,
    rank: i64,
}

impl GroupKey {
    pub fn new(queue: QueueId, sender: &str, chat: Option<&str>, coalescing: &Coalescing) -> Self {
        let key = serde_json::json!([sender, chat, coalescing.key]).to_string();
        Self { queue, key, min_interval: coalescing.min_interval, rank: coalescing.rank.try_into().unwrap_or(i64::MAX) }
    }

    pub fn can_supersede(&self, carrier: &Carrier) -> bool {
        self.rank >= carrier.rank
    }

    pub fn find_carrier(&self, tx: &Tx) -> SqlResult<Option<Carrier>> {
        let query = sql!("SELECT coalescing_group, events.id, session, sequence_number, target, bytes, event_count, rank
                          FROM coalescing_groups JOIN events ON events.id = carrier
                          WHERE coalescing_groups.id = (SELECT max(id) FROM coalescing_groups WHERE queue = ? AND key = ?)
                            AND coalescing_group IS NOT NULL AND dispatched_at IS NULL AND status =" QUEUED);
        tx.query_row(query, params![self.queue, self.key], |row| {
            let (coalescing_group, id, session, sequence_number, target, bytes, event_count, rank): (
                _,
                _,
                _,
                _,
                Option<Json<_>>,
                _,
                _,
                _,
            ) = row.try_into()?;
            let target = target.map_or(RouteTarget::Any, |Json(target)| target);
            let position = QueuePosition { session, sequence_number, coalescing_group };
            Ok(Carrier { id, position, target, bytes, event_count, rank })
        })
    }

    /// Starts a group with the event `carrier`. Returns the group's ID, and whether the event must be held.
    pub fn insert_group(&self, tx: &Tx, carrier: EventId) -> SqlResult<(i64, bool)> {
        let query = "SELECT dispatched_at FROM coalescing_groups
                     WHERE queue = ? AND key = ? AND dispatched_at IS NOT NULL ORDER BY id DESC LIMIT 1";
        let dispatched_at: Option<Timestamp> = tx.query_optional(query, params![self.queue, self.key])?;
        let release_at = dispatched_at.map(|at| at.min(tx.now).plus(self.min_interval)).filter(|&at| at > tx.now);
        let group = tx.query_value(
            "INSERT INTO coalescing_groups (queue, key, carrier, event_count, rank, min_interval, release_at)
             VALUES (?, ?, ?, 1, ?, ?, ?) RETURNING id",
            params![self.queue, self.key, carrier, self.rank, Timestamp(0).plus(self.min_interval), release_at],
        )?;
        Ok((group, release_at.is_some()))
    }

    /// The caller adjusts the queue's totals.
    pub fn supersede_carrier(&self, tx: &Tx, carrier: &Carrier, successor: EventId) -> SqlResult<()> {
        let update = sql!("UPDATE events SET status =" COALESCED ", status_reason = NULL, changed_at = ? WHERE id = ?");
        tx.execute(update, params![tx.now, carrier.id])?;
        let update = "UPDATE coalescing_groups SET carrier = ?, rank = ?, event_count = event_count + 1 WHERE id = ?";
        tx.execute(update, params![successor, self.rank, carrier.position.coalescing_group])
    }
}

define_handle!(QueueStore::coalescing -> CoalescingGroups);

impl CoalescingGroups<'_> {
    /// Routes each held event when its interval has elapsed.
    pub(crate) async fn release_held_events(self) -> Infallible {
        let (mut changes, mut backoff) = (self.store.subscribe_to_changes(), Backoff::for_local_errors());
        loop {
            match self.release_due_events().await {
                Ok(Some(delay)) => drop(tokio::time::timeout(delay, changes.changed()).await),
                Ok(None) => changes.changed().await,
                Err(error) => {
                    tracing::debug!("failed to release held events: {error}");
                    backoff.sleep().await;
                }
            }
        }
    }

    /// Returns the delay until the next call, or `None` if no event is held.
    async fn release_due_events(self) -> Result<Option<Duration>> {
        // The remaining time exceeds the interval only if the clock was set back. The event is then due.
        const DELAY: &str = "iif(release_at - ?2 > min_interval, 0, max(release_at - ?2, 0))";
        const IS_HELD: &str = "queue = ?1 AND release_at IS NOT NULL";
        let Self { store, queue } = self;
        let query =
            format!("SELECT min({DELAY}) FROM coalescing_groups INDEXED BY held_coalescing_groups WHERE {IS_HELD}");
        let delay_millis: Option<u64> = store.read(move |tx| tx.query_value(&query, params![queue, tx.now])).await?;
        if delay_millis == Some(0) {
            let release = move |tx: &mut Tx| {
                let update = format!(
                    "UPDATE coalescing_groups INDEXED BY held_coalescing_groups SET release_at = NULL
                     WHERE {IS_HELD} AND {DELAY} = 0 RETURNING carrier"
                );
                for id in tx.query_column::<EventId>(&update, params![queue, tx.now])? {
                    tx.execute(sql!("UPDATE events SET session =" NO_SESSION "WHERE id = ? AND session =" HELD), [id])?;
                }
                tx.route_unrouted_events(queue)
            };
            store.write(release).await?;
        }
        Ok(delay_millis.map(Duration::from_millis))
    }
}
