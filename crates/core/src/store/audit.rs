//! The audit log: who gave a verdict, ran a command, bound a chat or changed access. Only its age limits it.

use rusqlite::params;
use strum::{IntoStaticStr, VariantNames};

use crate::state::StateDir;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::{Store, define_handle};

const MAX_DETAIL_BYTES: usize = 4000;

/// The variant names are stored in lower case, and must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum AuditKind {
    Verdict,
    Command,
    Binding,
    Access,
}

#[derive(Clone, Debug)]
pub struct AuditRecord {
    pub kind: AuditKind,
    /// A sender ID, or [`Self::TERMINAL`].
    pub actor: String,
    pub chat: Option<String>,
    /// What was done. Must not contain a secret.
    pub detail: String,
}

impl AuditRecord {
    /// The actor of a command that was run on this machine.
    pub const TERMINAL: &str = "terminal";
}

define_handle!(Store::audit -> AuditLog);

impl AuditLog<'_> {
    pub async fn record(self, record: AuditRecord) -> Result<()> {
        self.store.write(move |tx| tx.record_audit(&record)).await
    }
}

impl Tx<'_> {
    pub(super) fn record_audit(&self, AuditRecord { kind, actor, chat, detail }: &AuditRecord) -> SqlResult<()> {
        let detail = &detail[..detail.floor_char_boundary(MAX_DETAIL_BYTES)];
        let insert = "INSERT INTO audit_records (at, kind, actor, chat, detail) VALUES (?, ?, ?, ?, ?)";
        self.execute(insert, params![self.now, <&str>::from(*kind), actor, chat, detail])
    }
}

/// Records an action of a CLI command.
pub async fn record_terminal_action(state: &StateDir, kind: AuditKind, detail: String) -> Result<()> {
    let record = AuditRecord { kind, actor: AuditRecord::TERMINAL.into(), chat: None, detail };
    Store::open_or_create(state).await?.audit().record(record).await
}
