//! Compares the access rules with their last logged version, and records the differences in the audit log.

use std::collections::BTreeSet;

use crate::model::ids::QueueId;
use crate::store::audit::{AuditKind, AuditRecord};
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::Result;
use crate::store::sql_types::Json;

/// Stored under the default queue ID, because all queues share the rules.
const RULES_KEY: &str = "logged_access_rules";

define_handle!(Store::access_log -> AccessLog);

impl AccessLog<'_> {
    /// Calls `read_rules` under the write lock, so that concurrent callers record each change once and in order. The
    /// first call only stores the rules.
    pub(crate) async fn record_changes(
        self,
        read_rules: impl FnOnce() -> Option<BTreeSet<String>> + Send + 'static,
    ) -> Result<()> {
        let record = move |tx: &mut Tx| {
            let Some(rules) = read_rules() else { return Ok(()) };
            let query = "SELECT value FROM key_values WHERE queue = 0 AND name = ?";
            if let Some(Json(previous)) = tx.query_optional::<Json<BTreeSet<String>>>(query, [RULES_KEY])? {
                if previous == rules {
                    return Ok(());
                }
                let removed = previous.difference(&rules).map(|rule| format!("Removed {rule}"));
                for detail in removed.chain(rules.difference(&previous).map(|rule| format!("Added {rule}"))) {
                    let actor = AuditRecord::TERMINAL.into();
                    tx.record_audit(&AuditRecord { kind: AuditKind::Access, actor, chat: None, detail })?;
                }
            }
            tx.set_value(QueueId::default(), RULES_KEY, &serde_json::to_string(&rules).unwrap_or_default())
        };
        self.store.write(record).await
    }
}
