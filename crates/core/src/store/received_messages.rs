//! Lookups among the stored events that are chat messages.

use std::collections::HashMap;
use std::time::Duration;

use rusqlite::{Params, Row, params};

use crate::model::ids::EventId;
use crate::model::routing::RouteTarget;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::records::{EventStatus, StoredEvent};
use crate::store::sql::sql;

const MAX_VERSIONS: usize = 20;

define_handle!(QueueStore::received_messages -> ReceivedMessages);

impl ReceivedMessages<'_> {
    /// Returns the newest `limit` events of `chat_address` that were not withheld, oldest first.
    pub(crate) async fn list_recent(self, chat_address: String, limit: usize) -> Result<Vec<StoredEvent>> {
        let condition = sql!("queue = ? AND chat = ? AND status !=" WITHHELD);
        let events = self.store.read(move |tx| query_messages(tx, condition, params![self.queue, chat_address, limit]));
        Ok(events.await?.into_iter().rev().collect())
    }

    /// Returns the events of one message, such as its edits, newest first.
    pub(crate) async fn list_versions(self, chat_address: String, message_id: String) -> Result<Vec<StoredEvent>> {
        let condition = "queue = ? AND chat = ? AND message = ?";
        self.store
            .read(move |tx| query_messages(tx, condition, params![self.queue, chat_address, message_id, MAX_VERSIONS]))
            .await
    }

    /// Returns the event `id`, or if that is `None`, the newest event of `chat_address` that has left the queue.
    pub(crate) async fn find_delivered(self, chat_address: String, id: Option<EventId>) -> Result<Option<StoredEvent>> {
        let condition =
            sql!("queue = ? AND chat = ? AND coalesce(events.id = ?, status IN (" SENT "," SEEN "," ANSWERED "))");
        self.store
            .read(move |tx| Ok(query_messages(tx, condition, params![self.queue, chat_address, id, 1])?.pop()))
            .await
    }

    /// Whether a message or a click with `dedup_key` was stored or executed.
    pub(crate) async fn is_processed(self, dedup_key: String) -> Result<bool> {
        self.store.read(move |tx| Ok(tx.find_event_by_dedup_key(self.queue, &dedup_key)?.is_some())).await
    }

    /// Like [`Self::is_processed`], but only within the last `max_age`.
    pub(crate) async fn is_recently_processed(self, dedup_key: String, max_age: Duration) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT 1 FROM dedup_keys WHERE queue = ? AND key = ? AND at >= ?)";
        self.store.read(move |tx| tx.query_value(query, params![self.queue, dedup_key, tx.now.minus(max_age)])).await
    }

    pub(crate) async fn find_by_attachment(self, file_id: String) -> Result<Option<StoredEvent>> {
        let condition = "queue = ?1 AND instr(extra, ?2)
                         AND EXISTS (SELECT 1 FROM json_each(extra, '$.attachments') WHERE value ->> '$[1].id' = ?2)";
        self.store.read(move |tx| Ok(query_messages(tx, condition, params![self.queue, file_id, 1])?.pop())).await
    }

    pub(crate) async fn get_last_status(self, chat_address: String) -> Result<Option<EventStatus>> {
        let query = "SELECT status FROM events WHERE queue = ? AND chat = ? AND message IS NOT NULL
                     ORDER BY id DESC LIMIT 1";
        self.store.read(move |tx| tx.query_optional(query, params![self.queue, chat_address])).await
    }

    /// Returns the project and session that a message was delivered to or is queued for.
    pub(crate) async fn find_message_route(
        self,
        chat_address: String,
        message_id: String,
    ) -> Result<Option<RouteTarget>> {
        let query = "SELECT target ->> '$.Project.project', session FROM events
                     WHERE queue = ? AND chat = ? AND message = ? ORDER BY id DESC LIMIT 1";
        let map_row = |row: &Row| <(Option<String>, _)>::try_from(row);
        let route =
            self.store.read(move |tx| tx.query_row(query, params![self.queue, chat_address, message_id], map_row));
        Ok(route.await?.and_then(|(project, session)| Some(RouteTarget::project(&project?, Some(session)))))
    }
}

define_handle!(Store::sender_names -> SenderNames);

impl SenderNames<'_> {
    /// Returns the display name in each sender's newest accepted message, or else in a rejected one.
    pub(crate) async fn list_names(self) -> Result<HashMap<String, String>> {
        let query = "SELECT sender, name FROM (
                         SELECT sender, name, 0 AS rank FROM rejections UNION ALL
                         SELECT sender, value ->> 1, events.id FROM events, json_each(meta) WHERE value ->> 0 = 'user'
                           AND events.id IN (SELECT max(id) FROM events WHERE message IS NOT NULL GROUP BY sender)
                     ) WHERE name IS NOT NULL ORDER BY rank";
        let names = self.store.read(move |tx| tx.query_rows(query, [], |row| <(String, String)>::try_from(row)));
        Ok(names.await?.into_iter().collect())
    }
}

/// Returns the chat messages that satisfy `condition`, newest first. The last of `params` is the limit.
fn query_messages(tx: &Tx, condition: &str, params: impl Params) -> SqlResult<Vec<StoredEvent>> {
    let query =
        format!("{} WHERE message IS NOT NULL AND {condition} ORDER BY events.id DESC LIMIT ?", StoredEvent::SELECT);
    tx.query_rows(&query, params, StoredEvent::from_row)
}
