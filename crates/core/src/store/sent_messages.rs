//! The chat messages that sessions have sent.

use rusqlite::{Params, params};

use crate::model::ids::{ProcessId, QueueId, RelayOriginId, SequenceNumber};
use crate::model::time::Timestamp;
use crate::state::limits::Limits;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::sql::sql;

#[derive(Clone, Debug)]
pub(crate) struct SentMessage {
    pub chat: String,
    pub chat_address: String,
    /// The platform's message ID.
    pub message: String,
    pub session: ProcessId,
    pub project: String,
    /// Whether the model wrote the message. False for prompts and notices.
    pub is_reply: bool,
    pub at: Timestamp,
    pub text: String,
    /// Set if the message belongs to another channel's conversation.
    pub relay_origin: Option<RelayOriginId>,
}

define_handle!(QueueStore::sent_messages -> SentMessages);

impl SentMessages<'_> {
    pub(crate) async fn record_message(self, sent: SentMessage, limits: Limits) -> Result<()> {
        self.store.write(move |tx| tx.record_sent_message(self.queue, &sent, &limits)).await
    }

    pub(crate) async fn find_message(self, chat: String, message_id: String) -> Result<Option<SentMessage>> {
        let clauses = "queue = ? AND chat = ? AND message = ?";
        self.store.read(move |tx| Ok(query_messages(tx, clauses, params![self.queue, chat, message_id])?.pop())).await
    }

    pub(crate) async fn has_sent_message(self, chat_address: String) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT 1 FROM sent_messages WHERE chat_address = ? AND queue = ?)";
        self.store.read(move |tx| tx.query_value(query, params![chat_address, self.queue])).await
    }

    /// Returns each `chat_address` that has a message since `oldest`, the most recently used first.
    pub(crate) async fn list_addresses(self, oldest: Timestamp) -> Result<Vec<String>> {
        let query = "SELECT chat_address FROM sent_messages WHERE queue = ? AND at >= ?
                     GROUP BY chat_address ORDER BY max(id) DESC";
        self.store.read(move |tx| tx.query_column(query, params![self.queue, oldest])).await
    }

    /// Returns the newest `limit` replies to `chat_address` whose text is not pruned, oldest first.
    pub(crate) async fn list_recent_replies(self, chat_address: String, limit: usize) -> Result<Vec<SentMessage>> {
        let clauses = "queue = ? AND chat_address = ? AND is_reply AND text != '' ORDER BY id DESC LIMIT ?";
        let replies = self.store.read(move |tx| query_messages(tx, clauses, params![self.queue, chat_address, limit]));
        Ok(replies.await?.into_iter().rev().collect())
    }
}

impl Tx<'_> {
    /// Only updates the text if the message is already recorded.
    pub(super) fn record_sent_message(&self, queue: QueueId, sent: &SentMessage, limits: &Limits) -> SqlResult<()> {
        let SentMessage { chat, chat_address, message, session, project, is_reply, at, text, relay_origin } = sent;
        self.execute(
            "INSERT INTO sent_messages (queue, chat, chat_address, message, session, project, is_reply, at, text,
                                        relay_origin)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?9, ?) ON CONFLICT DO UPDATE SET text = ?9",
            params![queue, chat, chat_address, message, session, project, is_reply, at, text, relay_origin],
        )?;
        let trim = "DELETE FROM sent_messages WHERE id <= (SELECT max(id) FROM sent_messages) - max(?, 1000)";
        self.execute(trim, [limits.log_events])?;
        match relay_origin {
            Some(origin) => self.execute(
                "UPDATE relay_origins SET root_message = ? WHERE id = ? AND chat_address = ? AND root_message IS NULL",
                params![message, origin, chat_address],
            ),
            // A session that sends the first message of a chat is assigned that chat.
            None if *is_reply => self.execute(
                "INSERT INTO chats (queue, chat, project, session, at)
                 SELECT ?, ?, project, id, ? FROM processes WHERE id = ? AND role = 'session' ON CONFLICT DO NOTHING",
                params![queue, chat_address, self.now.truncate_to_day(), session],
            ),
            None => Ok(()),
        }
    }

    /// Marks the recent events of `chat` as answered that `session` was sent up to and including `last_sent`.
    pub(super) fn mark_chat_answered(
        &self,
        chat: &str,
        session: ProcessId,
        last_sent: SequenceNumber,
    ) -> SqlResult<()> {
        self.execute(
            sql!("UPDATE events SET status =" ANSWERED ", status_reason = NULL, changed_at = ?
                  WHERE session = ? AND sequence_number <= ? AND status IN (" SENT "," SEEN ")
                    AND id IN (SELECT id FROM events WHERE chat = ? AND message IS NOT NULL
                               ORDER BY id DESC LIMIT 200)"),
            params![self.now, session, last_sent, chat],
        )
    }
}

fn query_messages(tx: &Tx, clauses: &str, params: impl Params) -> SqlResult<Vec<SentMessage>> {
    let query = format!(
        "SELECT chat, chat_address, message, session, project, is_reply, at, text, relay_origin
         FROM sent_messages WHERE {clauses}"
    );
    tx.query_rows(&query, params, |row| {
        let (chat, chat_address, message, session, project, is_reply, at, text, relay_origin) = row.try_into()?;
        Ok(SentMessage { chat, chat_address, message, session, project, is_reply, at, text, relay_origin })
    })
}
