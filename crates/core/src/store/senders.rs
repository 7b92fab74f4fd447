//! Rows that are keyed by a named sender, and their release when that sender is removed or replaced.

use std::collections::{BTreeMap, BTreeSet};

use rusqlite::params;

use crate::model::ids::QueueId;
use crate::model::origin::RejectionReason;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::key_value::HAS_PREFIX;
use crate::store::records::EventStatus;
use crate::store::sql::sql;
use crate::store::sql_types::Json;

/// Each sender's instance ID, by name. The ID distinguishes a sender from an earlier one with the same name.
pub type SenderIds = BTreeMap<String, String>;

/// Senders belong to the state directory, so their rows in `key_values` use an ID that no queue has.
const ALL_QUEUES: QueueId = QueueId(0);
const SENDER_IDS_KEY: &str = "sender_ids";
const MAX_CACHE_ENTRIES_PER_SENDER: u32 = 4_096;

define_handle!(Store::senders -> Senders);

impl Senders<'_> {
    /// Records the configured senders, and releases the rows of each one that is absent or has another ID.
    ///
    /// `reload` runs under the write lock, and its result supersedes `ids`. Thus a process with outdated `ids`
    /// cannot release a sender that another process has just recorded.
    pub async fn reconcile(
        self,
        ids: SenderIds,
        reload: impl FnOnce() -> Option<SenderIds> + Send + 'static,
    ) -> Result<()> {
        if self.store.read(|tx| get_sender_ids(tx)).await?.as_ref() == Some(&ids) {
            return Ok(());
        }
        let reconcile = move |tx: &mut Tx| {
            let ids = reload().unwrap_or(ids);
            let removed_names: BTreeSet<String> = match get_sender_ids(tx)? {
                Some(stored) => {
                    stored.into_iter().filter(|(name, id)| ids.get(name) != Some(id)).map(|(name, _)| name).collect()
                }
                // No IDs were recorded yet, so existing rows belong to the configured sender of that name, if any.
                None => list_sender_names(tx)?.into_iter().filter(|name| !ids.contains_key(name)).collect(),
            };
            removed_names.iter().try_for_each(|name| release_sender(tx, name))?;
            tx.execute("REPLACE INTO key_values VALUES (?, ?, ?)", params![ALL_QUEUES, SENDER_IDS_KEY, Json(&ids)])
        };
        self.store.write(reconcile).await
    }

    /// Returns the cached value of the first of `keys` that has one.
    pub async fn get_cached_value(self, sender: &str, keys: Vec<String>) -> Result<Option<String>> {
        let prefix = format_cache_prefix(sender);
        let find_first = move |tx: &mut Tx| {
            let query = "SELECT value ->> 1 FROM key_values WHERE queue = ? AND name = ? || ?";
            keys.iter()
                .find_map(|key| tx.query_optional(query, params![ALL_QUEUES, prefix, key]).transpose())
                .transpose()
        };
        self.store.read(find_first).await
    }

    /// Caches `value` under each of `keys`, and evicts the sender's oldest entries beyond the limit.
    pub async fn set_cached_value(self, sender: &str, keys: Vec<String>, value: String) -> Result<()> {
        let prefix = format_cache_prefix(sender);
        let insert_all = move |tx: &mut Tx| {
            for key in keys {
                tx.set_value(ALL_QUEUES, &format!("{prefix}{key}"), &serde_json::json!([tx.now.0, value]).to_string())?;
            }
            let count_query = format!("SELECT count(*) FROM key_values WHERE {HAS_PREFIX}");
            if tx.query_value::<u32>(&count_query, params![ALL_QUEUES, prefix])? > MAX_CACHE_ENTRIES_PER_SENDER {
                let evict = format!(
                    "DELETE FROM key_values WHERE queue = ?1
                       AND name IN (SELECT name FROM key_values WHERE {HAS_PREFIX} ORDER BY value ->> 0 LIMIT ?3)"
                );
                tx.execute(&evict, params![ALL_QUEUES, prefix, MAX_CACHE_ENTRIES_PER_SENDER / 10])?;
            }
            Ok(())
        };
        self.store.write(insert_all).await
    }
}

fn format_cache_prefix(sender: &str) -> String {
    format!("sender_cache:{sender:?}:")
}

fn get_sender_ids(tx: &Tx) -> SqlResult<Option<SenderIds>> {
    let query = "SELECT value FROM key_values WHERE queue = ? AND name = ?";
    Ok(tx.query_optional(query, params![ALL_QUEUES, SENDER_IDS_KEY])?.map(|Json(ids)| ids))
}

fn list_sender_names(tx: &Tx) -> SqlResult<Vec<String>> {
    let query = sql!("SELECT owner FROM chats WHERE owner IS NOT NULL
                      UNION SELECT audience FROM published_events WHERE audience IS NOT NULL
                      UNION SELECT sender FROM events WHERE status =" QUEUED
                     "UNION SELECT substr(key, 1, instr(key, ':') - 1) FROM dedup_keys");
    tx.query_column(query, [])
}

/// The default sender can read a published event that has no audience. An idempotency key has the form `NAME:DIGEST`.
fn release_sender(tx: &mut Tx, name: &str) -> SqlResult<()> {
    for id in tx.query_column(sql!("SELECT id FROM events WHERE status =" QUEUED "AND sender = ?"), [name])? {
        tx.mark_undeliverable(id, EventStatus::Withheld, &RejectionReason::SENDER_REMOVED)?;
    }
    tx.execute("DELETE FROM chats WHERE owner = ?", [name])?;
    tx.execute("UPDATE published_events SET audience = NULL WHERE audience = ?", [name])?;
    tx.execute("DELETE FROM dedup_keys WHERE rtrim(key, '0123456789abcdef') = ? || ':'", [name])?;
    tx.execute(&format!("DELETE FROM key_values WHERE {HAS_PREFIX}"), params![ALL_QUEUES, format_cache_prefix(name)])?;
    tx.should_notify = true;
    Ok(())
}
