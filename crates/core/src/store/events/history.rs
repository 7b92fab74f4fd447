//! The history of rejections, and replaying and discarding events.

use rusqlite::{Row, params};

use crate::model::ids::{EventId, QueueId};
use crate::model::origin::{Origin, RejectionReason};
use crate::model::text::format_count;
use crate::model::time::Timestamp;
use crate::state::limits::Limits;
use crate::store::audit::{AuditKind, AuditRecord};
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::records::EventStatus;
use crate::store::sql::sql;
use crate::store::sql_types::Json;

/// Selects among the queued events.
#[derive(Clone, Debug)]
pub enum EventSelection {
    Ids(Vec<EventId>),
    Sender(String),
}

/// All rejections with the same sender, room and reason.
#[derive(Debug)]
pub struct RejectionRecord {
    pub queue: String,
    pub origin: Origin,
    pub name: Option<String>,
    pub reason: RejectionReason,
    pub count: u64,
    pub last_at: Timestamp,
}

define_handle!(Store::history -> History);

impl History<'_> {
    /// Returns the newest `limit` rejection records, oldest first.
    pub async fn list_rejections(self, limit: u32) -> Result<Vec<RejectionRecord>> {
        let query = "SELECT queues.name, sender, nullif(room, ''), rejections.name, code, reason, count, at
                     FROM rejections JOIN queues ON queue = queues.id ORDER BY at DESC, rejections.rowid DESC LIMIT ?";
        let map_row = |row: &Row| {
            let (queue, sender, room, name, code, message, count, last_at): (_, _, _, _, _, String, _, _) =
                row.try_into()?;
            let reason = RejectionReason::new(code, message);
            Ok(RejectionRecord { queue, origin: Origin { sender, room }, name, reason, count, last_at })
        };
        Ok(self.store.read(move |tx| tx.query_rows(query, [limit], map_row)).await?.into_iter().rev().collect())
    }

    pub(crate) async fn get_last_event_id(self) -> Result<EventId> {
        self.store.read(|tx| tx.query_value("SELECT last_event FROM counters", [])).await
    }

    /// Requeues an event with its original ID. Returns its previous status, or `None` if `id` is not in the history.
    pub async fn replay_event(self, id: EventId, actor: String) -> Result<Option<EventStatus>> {
        let replay = move |tx: &mut Tx| {
            let previous_status = tx.replay_event(id)?;
            if previous_status.is_some_and(|status| status != EventStatus::Queued) {
                let detail = format!("replayed event {id}");
                tx.record_audit(&AuditRecord { kind: AuditKind::Command, actor, chat: None, detail })?;
            }
            Ok(previous_status)
        };
        self.store.write(replay).await
    }

    /// Moves queued events into the history without delivery. Returns their IDs in ascending order.
    pub async fn discard_events(self, selection: EventSelection, actor: String) -> Result<Vec<EventId>> {
        let discard = move |tx: &mut Tx| {
            let (ids, description): (Vec<EventId>, _) = match selection {
                EventSelection::Ids(ids) => {
                    let query = sql!("SELECT id FROM events
                                      WHERE id IN (SELECT value FROM json_each(?)) AND status =" QUEUED "ORDER BY id");
                    let ids: Vec<EventId> = tx.query_column(query, [Json(ids)])?;
                    let description = ids.iter().map(EventId::to_string).collect::<Vec<_>>().join(", ");
                    (ids, description)
                }
                EventSelection::Sender(sender) => {
                    let query = sql!("SELECT id FROM events WHERE sender = ? AND status =" QUEUED "ORDER BY id");
                    (tx.query_column(query, [&sender])?, format!("all of {sender}"))
                }
            };
            let reason = RejectionReason::from(format!("discarded by {actor}"));
            ids.iter().try_for_each(|&id| tx.mark_undeliverable(id, EventStatus::Discarded, &reason))?;
            if !ids.is_empty() {
                let detail = format!("discarded {}: {description}", format_count(ids.len() as u64, "waiting event"));
                tx.record_audit(&AuditRecord { kind: AuditKind::Command, actor, chat: None, detail })?;
                tx.should_notify = true;
            }
            Ok(ids)
        };
        self.store.write(discard).await
    }

    /// Deletes the rows and files that exceed `limits`.
    pub(crate) async fn prune(self, limits: Limits) -> Result<()> {
        self.store.write(move |tx| tx.prune_all(&limits)).await
    }
}

impl Tx<'_> {
    pub(super) fn replay_event(&mut self, id: EventId) -> SqlResult<Option<EventStatus>> {
        let found: Option<(EventStatus, QueueId, i64)> =
            self.query_row("SELECT status, queue, bytes FROM events WHERE id = ?", [id], |row| row.try_into())?;
        if let Some((_, queue, bytes)) = found.filter(|&(status, ..)| status != EventStatus::Queued) {
            let sequence_number = self.allocate_sequence_numbers(1)?.0 + 1;
            self.execute(
                sql!("UPDATE events SET status =" QUEUED ", session =" NO_SESSION ", sequence_number = ?,
                          expires = NULL, status_reason = NULL, is_unconfirmed = FALSE, changed_at = ?,
                          coalescing_group = NULL,
                          expects_activity = message IS NOT NULL WHERE id = ?"),
                params![sequence_number, self.now, id],
            )?;
            self.adjust_pending_totals(queue, 1, bytes)?;
            self.remove_dead_processes()?;
            self.route_unrouted_events(queue)?;
        }
        Ok(found.map(|(status, ..)| status))
    }
}
