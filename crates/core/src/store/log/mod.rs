//! The log: events, rejections, outbound messages and audit records in one list.

pub mod details;

use rusqlite::{Params, Row, params};
use serde::{Serialize, Serializer};
use sluice_types::text::sanitize_line;
use strum::VariantNames;

use crate::model::ids::EventId;
use crate::model::time::{Timestamp, serialize_rfc3339};
use crate::store::audit::AuditKind;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::records::EventStatus;
use crate::store::sql::sql;
use crate::store::sql_types::Json;

const MAX_TEXT_CHARS: usize = 200;

#[derive(Clone, Debug, Default)]
pub struct LogFilter {
    /// Empty to match every state.
    pub states: Vec<String>,
    pub sender: Option<String>,
    /// Also matches the chat's threads.
    pub chat: Option<String>,
    pub since: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EntryKind {
    Event,
    /// All rejections of one sender for one reason.
    Rejection,
    Outbound,
    Audit,
}

/// The field names are the keys of `log --json`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct LogEntry {
    pub kind: EntryKind,
    #[serde(serialize_with = "serialize_rfc3339")]
    pub at: Timestamp,
    /// When the entry was stored or last changed its state.
    #[serde(skip)]
    pub changed_at: Timestamp,
    pub queue: Option<String>,
    pub state: String,
    #[serde(serialize_with = "serialize_event_id")]
    pub event_id: Option<EventId>,
    /// The platform's message ID.
    pub message_id: Option<String>,
    /// The event that was queued in the position of this coalesced one.
    #[serde(serialize_with = "serialize_event_id")]
    pub carried_by: Option<EventId>,
    /// For an outbound message, its type, such as `reply`. For an audit record, the actor.
    pub sender: String,
    pub name: Option<String>,
    pub chat_id: Option<String>,
    pub reason: Option<String>,
    pub count: u64,
    /// `None` for a rejection and for a withheld event. In a list, one line that may be truncated.
    pub text: Option<String>,
}

fn serialize_event_id<S: Serializer>(id: &Option<EventId>, serializer: S) -> Result<S::Ok, S::Error> {
    id.map(|id| id.to_string()).serialize(serializer)
}

impl LogEntry {
    /// Returns every value of [`Self::state`].
    pub fn list_states() -> impl Iterator<Item = &'static str> {
        EventStatus::VARIANTS.iter().chain(&["dropped"]).chain(AuditKind::VARIANTS).copied()
    }

    fn from_row(kind: EntryKind, row: &Row) -> SqlResult<Self> {
        Ok(Self {
            kind,
            at: row.get("at")?,
            changed_at: row.get("changed_at")?,
            queue: row.get("queue_name")?,
            state: row.get("state")?,
            event_id: row.get("event_id")?,
            message_id: row.get("message_id")?,
            carried_by: row.get("carried_by")?,
            sender: row.get("sender")?,
            name: row.get("name")?,
            chat_id: row.get("chat_id")?,
            reason: row.get("reason")?,
            count: row.get("count")?,
            text: row.get("text")?,
        })
    }
}

/// A table that contributes entries.
#[derive(Clone, Copy)]
enum Source {
    Events,
    Rejections,
    Outbox,
    PublishedReplies,
    AuditRecords,
}

impl Source {
    const ALL: [Self; 5] = [Self::Events, Self::Rejections, Self::Outbox, Self::PublishedReplies, Self::AuditRecords];

    fn get_kind(self) -> EntryKind {
        match self {
            Self::Events => EntryKind::Event,
            Self::Rejections => EntryKind::Rejection,
            Self::Outbox | Self::PublishedReplies => EntryKind::Outbound,
            Self::AuditRecords => EntryKind::Audit,
        }
    }

    /// Returns the entries that satisfy `clauses`. These can also use the columns `position`, which orders the
    /// entries, and `queue`.
    fn query_entries(
        self,
        tx: &Tx,
        clauses: &str,
        params: impl Params,
        map_entry: fn(LogEntry) -> LogEntry,
    ) -> SqlResult<Vec<LogEntry>> {
        let select = match self {
            Self::Events => &format!(
                sql!("SELECT id, at, changed_at, queue, '{}' ->> status, id, message,
                             iif(status =" COALESCED ", (SELECT carrier FROM coalescing_groups WHERE id = coalescing_group), NULL),
                             sender, NULL, chat, status_reason, 1, iif(status =" WITHHELD ", NULL, content) FROM events"),
                serde_json::json!(EventStatus::VARIANTS)
            ),
            Self::Rejections => {
                "SELECT at, at, at, queue, 'dropped', NULL, NULL, NULL, sender, name, nullif(room, ''), reason, count, NULL
                 FROM rejections"
            }
            Self::Outbox => {
                "SELECT id, at, changed_at, queue, status, NULL, message_ids ->> 0, NULL, kind, NULL, chat_address,
                        status_reason, 1, text FROM outbox"
            }
            // A published reply has the chat ID that the sender chose, which is the `label` of its chat.
            Self::PublishedReplies => {
                "SELECT id, at, at, queue, 'sent', NULL, NULL, NULL, kind, NULL,
                        coalesce((SELECT chat FROM chats WHERE queue = reply.queue AND owner = audience
                                                           AND label = data ->> 'chat_id'), data ->> 'chat_id'),
                        NULL, 1, data ->> 'text' FROM published_events AS reply WHERE kind = 'reply'"
            }
            Self::AuditRecords => {
                "SELECT id, at, at, NULL, kind, NULL, NULL, NULL, actor, NULL, chat, NULL, 1, detail FROM audit_records"
            }
        };
        let query = format!(
            "WITH entries (position, at, changed_at, queue, state, event_id, message_id, carried_by, sender, name,
                           chat_id, reason, count, text) AS ({select})
             SELECT *, (SELECT name FROM queues WHERE id = queue) AS queue_name FROM entries {clauses}"
        );
        tx.query_rows(&query, params, |row| LogEntry::from_row(self.get_kind(), row).map(map_entry))
    }
}

define_handle!(Store::log -> Log);

impl Log<'_> {
    /// Returns the newest `limit` entries, oldest first.
    pub async fn list_entries(self, filter: LogFilter, limit: u32) -> Result<Vec<LogEntry>> {
        let mut entries = self.list_matching(filter, Timestamp::default(), limit).await?;
        entries.sort_by_key(|entry| entry.at);
        entries.drain(..entries.len().saturating_sub(limit as usize));
        Ok(entries)
    }

    /// Returns the entries that were stored or changed at or after `changed_since`, in that order.
    pub async fn list_changed_entries(self, filter: LogFilter, changed_since: Timestamp) -> Result<Vec<LogEntry>> {
        let mut entries = self.list_matching(filter, changed_since, u32::MAX).await?;
        entries.sort_by_key(|entry| entry.changed_at);
        Ok(entries)
    }

    /// Returns a number that changes whenever another process commits.
    pub async fn get_data_version(self) -> Result<i64> {
        self.store.read(|tx| tx.query_value("PRAGMA data_version", [])).await
    }

    /// Returns the newest `limit` entries of each source.
    async fn list_matching(self, filter: LogFilter, changed_since: Timestamp, limit: u32) -> Result<Vec<LogEntry>> {
        let clauses = "WHERE changed_at >= ?1 AND at >= coalesce(?2, at) AND sender = coalesce(?3, sender)
                         AND (?4 IS NULL OR chat_id = ?4 OR instr(chat_id, ?4 || ':') = 1)
                         AND (?5 = '[]' OR state IN (SELECT value FROM json_each(?5)))
                       ORDER BY position DESC LIMIT ?6";
        let list = move |tx: &mut Tx| {
            let LogFilter { states, sender, chat, since } = &filter;
            let mut entries = Vec::new();
            for source in Source::ALL {
                let params = params![changed_since, since, sender, chat, Json(states), limit];
                entries.extend(source.query_entries(tx, clauses, params, summarize_text)?.into_iter().rev());
            }
            Ok(entries)
        };
        self.store.read(list).await
    }
}

fn summarize_text(entry: LogEntry) -> LogEntry {
    // An audit record is already limited, and `show` cannot print it.
    let max_chars = if entry.kind == EntryKind::Audit { usize::MAX } else { MAX_TEXT_CHARS };
    LogEntry { text: entry.text.map(|text| sanitize_line(&text, max_chars)), ..entry }
}
