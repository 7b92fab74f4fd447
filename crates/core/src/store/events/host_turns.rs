//! The turns that a host reports through the `sluice/host` extension, and the resulting status of their events.

use rusqlite::{Row, params};

use crate::model::ids::{EventId, QueueId};
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::records::EventStatus;
use crate::store::sql::sql;

/// The number of turns after which an ended one is deleted.
const RETAINED_TURN_COUNT: u32 = 1000;

#[derive(Clone)]
pub(crate) struct HostTurn {
    pub turn_id: String,
    pub agent_session: String,
    pub chat: Option<String>,
    pub event: Option<EventId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StartOutcome {
    Started,
    /// The turn is already known.
    Duplicate,
    /// The event was discarded after its delivery, so the turn is not recorded.
    Discarded,
}

define_handle!(QueueStore::host_turns -> HostTurns);

impl HostTurns<'_> {
    /// Records `turn` as running, and its event as seen.
    pub(crate) async fn start_turn(self, turn: HostTurn) -> Result<StartOutcome> {
        let start = move |tx: &mut Tx| {
            let query =
                sql!("SELECT EXISTS (SELECT 1 FROM events WHERE id = ? AND queue = ? AND status =" DISCARDED ")");
            if tx.query_value(query, params![turn.event, self.queue])? {
                return Ok(StartOutcome::Discarded);
            }
            if !insert_turn(tx, self.queue, &turn)? {
                return Ok(StartOutcome::Duplicate);
            }
            set_event_status(tx, self.queue, &turn, EventStatus::Seen, None).map(|()| StartOutcome::Started)
        };
        self.store.write(start).await
    }

    /// Discards this session's oldest queued event of `chat` that precedes `first_later_event`, unless a turn of `chat`
    /// is running. Returns whether it discarded one.
    pub(crate) async fn discard_unstarted_event(self, chat: String, first_later_event: EventId) -> Result<bool> {
        let discard = move |tx: &mut Tx| {
            let query = sql!("SELECT id FROM events WHERE status =" QUEUED "AND session = ?1 AND chat = ?2 AND id < ?3
                                AND NOT EXISTS (SELECT 1 FROM host_turns WHERE is_running AND session = ?1 AND chat = ?2)
                              ORDER BY sequence_number LIMIT 1");
            let Some(id) = tx.query_optional(query, params![tx.process_id, chat, first_later_event])? else {
                return Ok(false);
            };
            tx.should_notify = true;
            tx.mark_undeliverable(id, EventStatus::Discarded, &"stopped by a user".into()).map(|()| true)
        };
        self.store.write(discard).await
    }

    pub(crate) async fn has_ended(self, turn_id: String) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT 1 FROM host_turns WHERE turn_id = ? AND NOT is_running)";
        self.store.read(move |tx| tx.query_value(query, [turn_id])).await
    }

    /// Records `turn` as ended. Its event is answered, or failed if there is a `failure_reason`.
    pub(crate) async fn end_turn(self, turn: HostTurn, failure_reason: Option<String>) -> Result<()> {
        let end = move |tx: &mut Tx| {
            insert_turn(tx, self.queue, &turn)?;
            tx.execute("UPDATE host_turns SET is_running = FALSE WHERE turn_id = ?", [&turn.turn_id])?;
            let prune = "DELETE FROM host_turns WHERE NOT is_running AND id <= (SELECT max(id) FROM host_turns) - ?";
            tx.execute(prune, [RETAINED_TURN_COUNT])?;
            let status = if failure_reason.is_some() { EventStatus::Failed } else { EventStatus::Answered };
            set_event_status(tx, self.queue, &turn, status, failure_reason.as_deref())
        };
        self.store.write(end).await
    }

    /// Keeps the event of `turn` queued, because no agent got it. Undoes the start of the turn, if that was recorded.
    pub(crate) async fn requeue_event(self, turn: HostTurn, reason: String) -> Result<()> {
        let requeue = move |tx: &mut Tx| {
            if tx.execute_and_check("DELETE FROM host_turns WHERE turn_id = ?", [&turn.turn_id])? {
                let update = sql!("UPDATE events SET status =" QUEUED ", session = ?, changed_at = ?
                                   WHERE id = ? AND queue = ? AND status IN (" SEEN "," ANSWERED ") RETURNING bytes");
                if let Some(bytes) =
                    tx.query_optional(update, params![tx.process_id, tx.now, turn.event, self.queue])?
                {
                    tx.adjust_pending_totals(self.queue, 1, bytes)?;
                }
            }
            let update = sql!("UPDATE events SET status_reason = ? WHERE id = ? AND queue = ? AND status =" QUEUED);
            tx.execute(update, params![reason, turn.event, self.queue])
        };
        self.store.write(requeue).await
    }

    /// Returns the running turns whose session has exited.
    pub(crate) async fn list_orphaned_turns(self) -> Result<Vec<HostTurn>> {
        let query = "SELECT turn_id, agent_session, chat, event FROM host_turns INDEXED BY running_host_turns
                     WHERE is_running AND queue = ? AND session NOT IN (SELECT id FROM processes)";
        let map_row = |row: &Row| {
            row.try_into().map(|(turn_id, agent_session, chat, event)| HostTurn { turn_id, agent_session, chat, event })
        };
        self.store.read(move |tx| tx.query_rows(query, [self.queue], map_row)).await
    }

    /// Marks the event of an orphaned `turn` as failed. The turn is deleted, so that a host that outlived its server
    /// can still report the result.
    pub(crate) async fn remove_orphaned_turn(self, turn: HostTurn, reason: String) -> Result<()> {
        let remove = move |tx: &mut Tx| {
            if !tx.execute_and_check("DELETE FROM host_turns WHERE turn_id = ? AND is_running", [&turn.turn_id])? {
                return Ok(());
            }
            // An event that was replayed in the meantime is queued, or has another turn.
            tx.execute(
                sql!("UPDATE events SET status =" FAILED ", status_reason = ?1, changed_at = ?2
                      WHERE id = ?3 AND status IN (" SEEN "," ANSWERED ")
                        AND NOT EXISTS (SELECT 1 FROM host_turns WHERE is_running AND event = ?3)"),
                params![reason, tx.now, turn.event],
            )
        };
        self.store.write(remove).await
    }
}

/// Returns false if the turn exists.
fn insert_turn(tx: &Tx, queue: QueueId, turn: &HostTurn) -> SqlResult<bool> {
    tx.execute_and_check(
        "INSERT OR IGNORE INTO host_turns (turn_id, queue, session, agent_session, chat, event, is_running)
         VALUES (?, ?, ?, ?, ?, ?, TRUE)",
        params![turn.turn_id, queue, tx.process_id, turn.agent_session, turn.chat, turn.event],
    )
}

/// Sets the status of the event of `turn`, and removes it from the queue if it is queued.
fn set_event_status(
    tx: &Tx,
    queue: QueueId,
    turn: &HostTurn,
    status: EventStatus,
    reason: Option<&str>,
) -> SqlResult<()> {
    let query = sql!("SELECT bytes FROM events WHERE id = ? AND queue = ? AND status =" QUEUED);
    if let Some(bytes) = tx.query_optional::<i64>(query, params![turn.event, queue])? {
        tx.adjust_pending_totals(queue, -1, -bytes)?;
    }
    tx.execute(
        "UPDATE events SET status = ?, status_reason = ?, changed_at = ?, expects_activity = FALSE
         WHERE id = ? AND queue = ?",
        params![status, reason, tx.now, turn.event, queue],
    )
}
