//! One event with its history and replies, and the backlog of outbound messages.

use std::path::PathBuf;

use rusqlite::params;
use serde::Serialize;

use crate::model::ids::{EventId, QueueId};
use crate::model::meta::Meta;
use crate::model::time::{Timestamp, serialize_rfc3339};
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::log::{Log, LogEntry, Source};
use crate::store::records::EventStatus;
use crate::store::sql::sql;
use crate::store::sql_types::Json;

/// The field names are the keys of `show --json`.
#[derive(Debug, Serialize)]
pub struct EventDetails {
    /// Its text is complete.
    #[serde(flatten)]
    pub entry: LogEntry,
    /// Empty for a withheld event.
    #[serde(serialize_with = "Meta::serialize_as_object")]
    pub meta: Meta,
    pub files: Vec<PathBuf>,
    /// The events that were coalesced into this one.
    #[serde(serialize_with = "serialize_event_ids")]
    pub carries: Vec<EventId>,
    pub history: Vec<Transition>,
    pub replies: Vec<LogEntry>,
}

fn serialize_event_ids<S: serde::Serializer>(ids: &[EventId], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(ids.iter().map(EventId::to_string))
}

#[derive(Debug, Serialize)]
pub struct Transition {
    #[serde(serialize_with = "serialize_rfc3339")]
    pub at: Timestamp,
    pub state: EventStatus,
    pub reason: Option<String>,
}

/// The outbound messages of one queue that have not been sent yet.
#[derive(Debug)]
pub struct OutboundBacklog {
    pub count: u64,
    pub oldest_at: Option<Timestamp>,
    /// The most recent error of a waiting message.
    pub last_error: Option<String>,
}

impl Log<'_> {
    /// Returns `None` if `id` is not in the history.
    pub async fn get_event_details(self, id: EventId) -> Result<Option<EventDetails>> {
        let get_details = move |tx: &mut Tx| {
            let entry = Source::Events.query_entries(tx, "WHERE position = ?", [id], |entry| entry)?.pop();
            let Some(entry) = entry else { return Ok(None) };
            let query = sql!("SELECT iif(status =" WITHHELD ", '[]', meta) FROM events WHERE id = ?");
            let Json(meta) = tx.query_value(query, [id])?;
            let query = sql!("SELECT id FROM events WHERE status =" COALESCED "AND id < ?1
                              AND coalescing_group = (SELECT id FROM coalescing_groups WHERE carrier = ?1) ORDER BY id");
            let (carries, history) = (tx.query_column(query, [id])?, list_transitions(tx, id)?);
            let query = sql!("SELECT name FROM files JOIN events ON event = id WHERE event = ? AND status !=" WITHHELD);
            let files = tx.query_rows(query, [id], |row| Ok(tx.state.inbox().join(row.get::<_, String>(0)?)))?;
            // An existing file may have been edited. On a full disk, the rest of the event can still be shown.
            if files.iter().any(|path| !path.exists())
                && let Err(error) = tx.write_deferred_files(id)
            {
                tracing::warn!("{error}");
            }
            let is_delivered = |transition: &Transition| {
                use EventStatus::{Answered, Failed, Seen, Sent};
                matches!(transition.state, Sent | Seen | Answered | Failed)
            };
            let replies = if history.iter().any(is_delivered) { list_replies(tx, id)? } else { Vec::new() };
            Ok(Some(EventDetails { entry, meta, files, carries, history, replies }))
        };
        self.store.read(get_details).await
    }

    /// Includes the alerts that another channel has relayed to this one.
    pub async fn get_outbound_backlog(self, queue: QueueId) -> Result<OutboundBacklog> {
        let query = "SELECT count(*), min(at), (SELECT status_reason FROM outbox
                                                WHERE queue = ?1 AND status = 'queued' AND status_reason IS NOT NULL
                                                ORDER BY changed_at DESC LIMIT 1)
                     FROM (SELECT at FROM outbox WHERE queue = ?1 AND status = 'queued'
                           UNION ALL SELECT at FROM relay_messages WHERE kind = 'request')";
        let (count, oldest_at, last_error) =
            self.store.read(move |tx| tx.prepare(query)?.query_row([queue], |row| row.try_into())).await?;
        Ok(OutboundBacklog { count, oldest_at, last_error })
    }

    /// Returns how many outbound messages have failed since `oldest`, and the reason of the last one.
    pub async fn count_outbound_failures(self, queue: QueueId, oldest: Timestamp) -> Result<(u64, Option<String>)> {
        // With `max`, SQLite takes `status_reason` from the row that has the maximum.
        let query = "SELECT count(*), status_reason, max(changed_at) FROM outbox
                     WHERE queue = ? AND status = 'failed' AND changed_at >= ?";
        let map_row = |row: &rusqlite::Row| Ok((row.get(0)?, row.get(1)?));
        self.store.read(move |tx| tx.prepare(query)?.query_row(params![queue, oldest], map_row)).await
    }
}

fn list_transitions(tx: &Tx, id: EventId) -> SqlResult<Vec<Transition>> {
    let map_row = |row: &rusqlite::Row| row.try_into().map(|(at, state, reason)| Transition { at, state, reason });
    let earlier =
        tx.query_rows("SELECT at, status, reason FROM event_transitions WHERE event = ? ORDER BY id", [id], map_row)?;
    let current = tx.query_row("SELECT changed_at, status, status_reason FROM events WHERE id = ?", [id], map_row)?;
    let mut history: Vec<_> = earlier.into_iter().chain(current).collect();
    if history.first().is_some_and(|first| first.state != EventStatus::Queued) {
        let at = tx.query_value("SELECT at FROM events WHERE id = ?", [id])?;
        history.insert(0, Transition { at, state: EventStatus::Queued, reason: None });
    }
    Ok(history)
}

/// A reply does not name its event. These are the chat's replies from the start of the event's turn until the start of
/// a later one.
fn list_replies(tx: &Tx, id: EventId) -> SqlResult<Vec<LogEntry>> {
    const START_TIME: &str = sql!("coalesce((SELECT min(at) FROM event_transitions WHERE event = events.id AND status =" SEEN "),
                                            iif(status =" SEEN ", changed_at, at))");
    let query = format!("SELECT queue, chat, {START_TIME} FROM events WHERE id = ?");
    let (queue, chat, start): (QueueId, Option<String>, Timestamp) =
        tx.prepare(&query)?.query_row([id], |row| row.try_into())?;
    let clauses = "WHERE queue = ? AND chat_id = ? AND at >= ? AND sender = 'reply' ORDER BY position LIMIT 100";
    let mut replies = Vec::new();
    for source in [Source::Outbox, Source::PublishedReplies] {
        replies.extend(source.query_entries(tx, clauses, params![queue, chat, start], |entry| entry)?);
    }
    if let Some(first_reply) = replies.first() {
        let query = format!(
            "SELECT min({START_TIME}) FROM events WHERE id > ? AND queue = ? AND chat = ? AND {START_TIME} > ?"
        );
        let end: Option<Timestamp> = tx.query_value(&query, params![id, queue, chat, first_reply.at])?;
        replies.retain(|reply| end.is_none_or(|end| reply.at < end));
    }
    Ok(replies)
}
