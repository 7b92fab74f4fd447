//! The typing indicators that a platform shows until they are removed.

use rusqlite::params;

use crate::model::ids::ProcessId;
use crate::state::lock;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::Result;

define_handle!(QueueStore::typing_indicators -> IndicatorRecords);

impl IndicatorRecords<'_> {
    pub(crate) async fn insert_indicator(self, chat_address: String, message_id: String) -> Result<()> {
        let insert = "INSERT OR REPLACE INTO typing_indicators VALUES (?, ?, ?, ?)";
        self.store
            .write(move |tx| tx.execute(insert, params![self.queue, chat_address, message_id, tx.process_id]))
            .await
    }

    pub(crate) async fn delete_indicator(self, chat_address: String, message_id: String) -> Result<()> {
        let delete = "DELETE FROM typing_indicators WHERE queue = ? AND chat_address = ? AND message = ?";
        self.store.write(move |tx| tx.execute(delete, params![self.queue, chat_address, message_id])).await
    }

    /// Returns the chat address and message ID of each indicator whose process has exited.
    pub(crate) async fn list_orphaned(self) -> Result<Vec<(String, String)>> {
        let list = move |tx: &mut Tx| {
            let query = "SELECT chat_address, message, process FROM typing_indicators WHERE queue = ? AND process != ?";
            let mut rows: Vec<(String, String, ProcessId)> =
                tx.query_rows(query, params![self.queue, tx.process_id], |row| row.try_into())?;
            rows.retain(|&(_, _, process)| !lock::is_process_alive(tx.state, process));
            Ok(rows.into_iter().map(|(chat_address, message_id, _)| (chat_address, message_id)).collect())
        };
        self.store.read(list).await
    }
}
