//! A queue's key-value pairs, such as cursors.

use rusqlite::params;

use crate::model::ids::QueueId;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};

/// Selects the keys of queue `?1` that start with `?2`.
pub(super) const HAS_PREFIX: &str = "queue = ?1 AND name >= ?2 AND name < ?2 || char(1114111)";

define_handle!(QueueStore::values -> KeyValues);

impl KeyValues<'_> {
    pub async fn get_value(self, key: String) -> Result<Option<String>> {
        let query = "SELECT value FROM key_values WHERE queue = ? AND name = ?";
        self.store.read(move |tx| tx.query_optional(query, params![self.queue, key])).await
    }

    /// Returns the pairs whose key starts with `prefix`, with the prefix removed.
    pub(crate) async fn list_by_prefix(self, prefix: &'static str) -> Result<Vec<(String, String)>> {
        let query = format!("SELECT substr(name, length(?2) + 1), value FROM key_values WHERE {HAS_PREFIX}");
        self.store.read(move |tx| tx.query_rows(&query, params![self.queue, prefix], |row| row.try_into())).await
    }

    pub async fn set_value(self, key: String, value: String) -> Result<()> {
        self.store.write(move |tx| tx.set_value(self.queue, &key, &value)).await
    }
}

impl Tx<'_> {
    pub(super) fn set_value(&self, queue: QueueId, key: &str, value: &str) -> SqlResult<()> {
        let upsert = "INSERT INTO key_values VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?3";
        self.execute(upsert, params![queue, key, value])
    }
}
