//! The relay's tables: messages from the processes of other channels, and the conversations that are shown in chats.

use rusqlite::{Row, params};

use crate::model::ids::{ProcessId, QueueId, RelayOriginId};
use crate::model::relay::RelaySource;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::Result;
use crate::store::sql_types::Json;

/// What a relay message contains, and who reads it.
#[derive(Clone, Copy)]
pub(crate) enum RelayTopic {
    /// For the receiver of a chat platform.
    Request,
    /// For the process that made the request.
    Response(ProcessId),
    /// For the receiver of this queue.
    Reply(QueueId),
    /// A reply that the receiver of this chat queue has not passed on yet.
    PendingReply(QueueId),
    /// For the process whose turn is to be stopped.
    Stop(ProcessId),
}

impl RelayTopic {
    /// Returns the values of the columns `kind` and `addressee`.
    fn to_columns(self) -> (&'static str, i64) {
        match self {
            Self::Request => ("request", 0),
            Self::Response(process) => ("response", process.0),
            Self::Reply(queue) => ("reply", queue.0),
            Self::PendingReply(queue) => ("pending reply", queue.0),
            Self::Stop(process) => ("stop", process.0),
        }
    }
}

pub(crate) struct RelayMessage {
    pub id: i64,
    pub key: String,
    pub body: String,
}

pub(crate) struct StoredOrigin {
    pub chat_address: String,
    pub source: RelaySource,
    /// The ID of the first message that was sent to `chat_address` for this origin.
    pub root_message: Option<String>,
}

define_handle!(Store::relay_messages -> RelayMessages);

impl RelayMessages<'_> {
    /// Has no effect if `key` is already stored.
    pub(crate) async fn insert_message(self, topic: RelayTopic, key: String, body: String) -> Result<()> {
        let insert = move |tx: &mut Tx| {
            let (kind, addressee) = topic.to_columns();
            tx.should_notify = true;
            tx.execute(
                "INSERT OR IGNORE INTO relay_messages (kind, addressee, key, at, body) VALUES (?, ?, ?, ?, ?)",
                params![kind, addressee, key, tx.now, body],
            )
        };
        self.store.write(insert).await
    }

    /// Returns the oldest message of `topic` whose ID is greater than `after`.
    pub(crate) async fn find_next(self, topic: RelayTopic, after: i64) -> Result<Option<RelayMessage>> {
        let (kind, addressee) = topic.to_columns();
        let query = "SELECT id, key, body FROM relay_messages WHERE kind = ? AND addressee = ? AND id > ? ORDER BY id";
        let map_row = |row: &Row| row.try_into().map(|(id, key, body)| RelayMessage { id, key, body });
        self.store.read(move |tx| tx.query_row(query, params![kind, addressee, after], map_row)).await
    }

    pub(crate) async fn find_body(self, key: String) -> Result<Option<String>> {
        self.store.read(move |tx| tx.query_optional("SELECT body FROM relay_messages WHERE key = ?", [key])).await
    }

    pub(crate) async fn delete_message(self, key: String) -> Result<()> {
        self.store.write(move |tx| tx.execute("DELETE FROM relay_messages WHERE key = ?", [key])).await
    }
}

define_handle!(QueueStore::relay_origins -> RelayOrigins);

impl RelayOrigins<'_> {
    /// Returns the ID of the conversation of `source` in `chat_address`, and makes `source` its current description.
    pub(crate) async fn save_origin(self, chat_address: String, source: RelaySource) -> Result<RelayOriginId> {
        let values = (self.queue, chat_address, source.get_conversation_key(), source);
        let (queue, chat_address, conversation, source) = values.clone();
        let find_unchanged = move |tx: &mut Tx| {
            tx.query_optional(
                "SELECT id FROM relay_origins WHERE queue = ? AND chat_address = ? AND conversation = ? AND source = ?",
                params![queue, chat_address, conversation, Json(source)],
            )
        };
        if let Some(id) = self.store.read(find_unchanged).await? {
            return Ok(id);
        }
        let (queue, chat_address, conversation, source) = values;
        let upsert = move |tx: &mut Tx| {
            tx.query_value(
                "INSERT INTO relay_origins (queue, chat_address, conversation, source, at) VALUES (?, ?, ?, ?4, ?5)
                 ON CONFLICT DO UPDATE SET source = ?4, at = ?5 RETURNING id",
                params![queue, chat_address, conversation, Json(source), tx.now],
            )
        };
        self.store.write(upsert).await
    }

    pub(crate) async fn find_origin(self, id: RelayOriginId) -> Result<Option<StoredOrigin>> {
        let query = "SELECT chat_address, source, root_message FROM relay_origins WHERE id = ? AND queue = ?";
        let map_row = |row: &Row| {
            let (chat_address, Json(source), root_message) = row.try_into()?;
            Ok(StoredOrigin { chat_address, source, root_message })
        };
        self.store.read(move |tx| tx.query_row(query, params![id, self.queue], map_row)).await
    }
}
