//! The outbox: chat messages that are stored before they are sent, and remain afterward as their log.

use rusqlite::{Row, params};
use strum::{EnumString, IntoStaticStr};

use crate::model::ids::{OutboxId, ProcessId, PromptId, QueueId, SequenceNumber};
use crate::model::time::Timestamp;
use crate::state::limits::Limits;
use crate::state::lock;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::sent_messages::SentMessage;
use crate::store::sql_types::{Json, impl_enum_columns};
use crate::store::{Store, define_handle};

/// The variant names are stored in lower case, and must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum OutboxStatus {
    Queued,
    Sent,
    /// The platform or the access rules refused the message.
    Failed,
    /// The message's prompt closed before it was sent.
    Dropped,
}

/// The variant names are stored in lower case, and must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum OutboxKind {
    Reply,
    Prompt,
    Notice,
    Edit,
}

impl_enum_columns!(OutboxKind, OutboxStatus);

pub(crate) struct NewMessage {
    /// Messages with the same value are sent in order.
    pub chat: String,
    pub chat_address: String,
    pub kind: OutboxKind,
    pub nonce: String,
    pub dedup_key: Option<String>,
    /// An excerpt for `log`.
    pub text: String,
    pub payload: String,
}

/// The oldest queued message of a chat.
pub(crate) struct QueueHead {
    pub id: OutboxId,
    pub chat: String,
    pub owner: ProcessId,
    /// Whether `owner` is this process or has exited.
    pub is_claimable: bool,
}

pub(crate) struct QueuedMessage {
    pub at: Timestamp,
    pub nonce: String,
    pub payload: String,
}

pub(crate) struct SendReport {
    pub status: OutboxStatus,
    /// The platform's ID of each part that was sent.
    pub message_ids: Vec<String>,
    /// Why the message failed or was dropped, or the last error while it is queued.
    pub reason: Option<String>,
}

/// The changes that follow from one part being sent.
#[derive(Clone)]
pub(crate) struct SentPart {
    pub chat_address: String,
    pub message_id: String,
    /// `None` if this was the last part.
    pub remaining_payload: Option<String>,
    /// Shown in `log`.
    pub warning: Option<&'static str>,
    /// Set if a reply to the part must be routed.
    pub record: Option<SentMessage>,
    /// Set if the part answers the events that this session was sent, up to this sequence number.
    pub answered: Option<(ProcessId, SequenceNumber)>,
    /// Set if the part has a prompt's buttons. The string is appended to the prompt's messages.
    pub prompt_message: Option<(PromptId, String)>,
}

impl Store {
    /// Returns the ID of the queue `name`, for a command that enqueues a message without joining the queue.
    pub(crate) async fn ensure_queue(&self, name: String) -> Result<QueueId> {
        let upsert = "INSERT INTO queues (name) VALUES (?1) ON CONFLICT DO UPDATE SET name = ?1 RETURNING id";
        self.write(move |tx| tx.query_value(upsert, [name])).await
    }
}

define_handle!(QueueStore::outbox -> Outbox);

impl Outbox<'_> {
    pub(crate) async fn insert_message(self, message: NewMessage, limits: Limits) -> Result<OutboxId> {
        let insert = move |tx: &mut Tx| {
            let id = tx.insert_outbox_message(self.queue, &message)?;
            let trim = "DELETE FROM outbox WHERE id <= ? - max(?, 1000) AND status != 'queued'";
            tx.execute(trim, params![id, limits.log_events]).map(|()| id)
        };
        self.store.write(insert).await
    }

    pub(crate) async fn list_heads(self) -> Result<Vec<QueueHead>> {
        // With `min`, SQLite takes the other columns from the row that has the minimum.
        let query = "SELECT min(id), chat, owner FROM outbox WHERE status = 'queued' AND queue = ? GROUP BY chat";
        let list = move |tx: &mut Tx| {
            tx.query_rows(query, [self.queue], |row| {
                let (id, chat, owner) = row.try_into()?;
                let is_claimable = owner == tx.process_id || !lock::is_process_alive(tx.state, owner);
                Ok(QueueHead { id, chat, owner, is_claimable })
            })
        };
        self.store.read(list).await
    }

    /// Makes this process the owner of `id`, unless another process has claimed it from `previous_owner`.
    pub(crate) async fn claim_message(self, id: OutboxId, previous_owner: ProcessId) -> Result<()> {
        let update = "UPDATE outbox SET owner = ? WHERE id = ? AND owner = ?";
        self.store.write(move |tx| tx.execute(update, params![tx.process_id, id, previous_owner])).await
    }

    /// Returns `None` unless `id` is queued and owned by this process.
    pub(crate) async fn get_owned_message(self, id: OutboxId) -> Result<Option<QueuedMessage>> {
        let query = "SELECT at, nonce, payload FROM outbox WHERE id = ? AND status = 'queued' AND owner = ?";
        let map_row = |row: &Row| row.try_into().map(|(at, nonce, payload)| QueuedMessage { at, nonce, payload });
        self.store.read(move |tx| tx.query_row(query, params![id, tx.process_id], map_row)).await
    }

    /// Moves `id` into the order of `chat`.
    pub(crate) async fn set_chat(self, id: OutboxId, chat: String, chat_address: String) -> Result<()> {
        let update = "UPDATE outbox SET chat = ?, chat_address = ? WHERE id = ?";
        self.store.write(move |tx| tx.execute(update, params![chat, chat_address, id])).await
    }

    pub(crate) async fn set_status(self, id: OutboxId, status: OutboxStatus, reason: String) -> Result<()> {
        let set_status = move |tx: &mut Tx| {
            tx.should_notify |= status != OutboxStatus::Queued;
            tx.execute(
                "UPDATE outbox SET status = ?1, status_reason = ?2, changed_at = ?3,
                                   payload = iif(?1 = 'queued', payload, NULL) WHERE id = ?4",
                params![status, reason, tx.now, id],
            )
        };
        self.store.write(set_status).await
    }

    pub(crate) async fn record_sent_part(self, id: OutboxId, part: SentPart, limits: Limits) -> Result<()> {
        let record = move |tx: &mut Tx| {
            tx.should_notify |= part.remaining_payload.is_none();
            tx.execute(
                "UPDATE outbox SET payload = ?1, status = iif(?1 IS NULL, 'sent', 'queued'), status_reason = ?6,
                                   message_ids = json_insert(message_ids, '$[#]', ?2), chat_address = ?3,
                                   changed_at = ?4 WHERE id = ?5",
                params![part.remaining_payload, part.message_id, part.chat_address, tx.now, id, part.warning],
            )?;
            if let Some(record) = &part.record {
                tx.record_sent_message(self.queue, record, &limits)?;
            }
            if let Some((session, last_sent)) = part.answered {
                tx.mark_chat_answered(&part.chat_address, session, last_sent)?;
            }
            if let Some((prompt_id, message)) = &part.prompt_message {
                let append =
                    "UPDATE prompts SET messages = json_insert(coalesce(messages, '[]'), '$[#]', ?) WHERE id = ?";
                tx.execute(append, params![message, prompt_id])?;
            }
            Ok(())
        };
        self.store.write(record).await
    }

    /// Whether the platform's `message_id` is that of a part that was sent to `chat`.
    pub(crate) async fn is_recorded(self, chat: String, message_id: String) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT 1 FROM outbox, json_each(message_ids) WHERE chat = ? AND value = ?)";
        self.store.read(move |tx| tx.query_value(query, [chat, message_id])).await
    }

    /// Returns `None` if `id` was pruned.
    pub(crate) async fn get_report(self, id: OutboxId) -> Result<Option<SendReport>> {
        let query = "SELECT status, message_ids, status_reason FROM outbox WHERE id = ?";
        let map_row = |row: &Row| {
            row.try_into().map(|(status, Json(message_ids), reason)| SendReport { status, message_ids, reason })
        };
        self.store.read(move |tx| tx.query_row(query, [id], map_row)).await
    }

    /// Returns the nonces of the queued messages of all queues.
    pub(crate) async fn list_queued_nonces(self) -> Result<Vec<String>> {
        self.store.read(|tx| tx.query_column("SELECT nonce FROM outbox WHERE status = 'queued'", [])).await
    }
}

impl Tx<'_> {
    /// Returns the ID of the existing message if `message.dedup_key` is already stored.
    pub(super) fn insert_outbox_message(&mut self, queue: QueueId, message: &NewMessage) -> SqlResult<OutboxId> {
        let NewMessage { chat, chat_address, kind, nonce, dedup_key, text, payload } = message;
        let find_duplicate = "SELECT id FROM outbox WHERE queue = ? AND dedup_key = ?";
        if let Some(id) = self.query_optional(find_duplicate, params![queue, dedup_key])? {
            return Ok(id);
        }
        self.should_notify = true;
        self.query_value(
            "INSERT INTO outbox (queue, chat, chat_address, kind, owner, nonce, dedup_key, text, payload, at, changed_at)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?10, ?10) RETURNING id",
            params![queue, chat, chat_address, kind, self.process_id, nonce, dedup_key, text, payload, self.now],
        )
    }
}
