//! The status messages and streams that show a running turn.

use rusqlite::{Row, params};

use crate::store::define_handle;
use crate::store::error::Result;

#[derive(Clone)]
pub(crate) struct ProgressMessage {
    pub chat_address: String,
    /// The platform's ID of the status message or the stream.
    pub id: String,
    pub is_stream: bool,
}

define_handle!(QueueStore::progress_messages -> ProgressMessages);

impl ProgressMessages<'_> {
    /// Records `message` as belonging to this process.
    pub(crate) async fn insert_message(self, message: ProgressMessage) -> Result<()> {
        let ProgressMessage { chat_address, id, is_stream } = message;
        let insert = "INSERT OR REPLACE INTO progress_messages VALUES (?, ?, ?, ?, ?)";
        self.store
            .write(move |tx| tx.execute(insert, params![self.queue, chat_address, id, is_stream, tx.process_id]))
            .await
    }

    pub(crate) async fn delete_message(self, message: ProgressMessage) -> Result<()> {
        let ProgressMessage { chat_address, id, is_stream } = message;
        let delete = "DELETE FROM progress_messages WHERE queue = ? AND chat_address = ? AND id = ? AND is_stream = ?";
        self.store.write(move |tx| tx.execute(delete, params![self.queue, chat_address, id, is_stream])).await
    }

    /// Returns the messages whose process has exited.
    pub(crate) async fn list_orphaned_messages(self) -> Result<Vec<ProgressMessage>> {
        let query = "SELECT chat_address, id, is_stream FROM progress_messages
                     WHERE queue = ? AND session != ? AND session NOT IN (SELECT id FROM processes)";
        let map_row = |row: &Row| {
            row.try_into().map(|(chat_address, id, is_stream)| ProgressMessage { chat_address, id, is_stream })
        };
        self.store.read(move |tx| tx.query_rows(query, params![self.queue, tx.process_id], map_row)).await
    }
}
