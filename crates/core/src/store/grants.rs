//! Permission grants: approvals that also cover later tool calls of the same agent session.

use rusqlite::{Params, params};
use serde::{Deserialize, Serialize};

use crate::model::ids::{PromptId, QueueId};
use crate::store::audit::AuditRecord;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};

/// What a grant covers. Two tool calls with equal keys are covered by the same grant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GrantKey {
    pub conversation: String,
    pub agent_session: String,
    /// Identifies the tool, and its input or rule.
    pub scope: String,
}

pub(crate) struct NewGrant {
    pub key: GrantKey,
    pub description: String,
    pub approver_id: String,
    pub approver_name: String,
}

pub(crate) struct Grant {
    pub id: i64,
    pub session_name: String,
    pub description: String,
    pub approver_id: String,
    pub approver_name: String,
}

define_handle!(QueueStore::grants -> Grants);

impl Grants<'_> {
    /// Returns this process's grants that have `key`.
    pub(crate) async fn find_grants(self, key: GrantKey) -> Result<Vec<Grant>> {
        let condition = "session = ? AND conversation = ? AND agent_session = ? AND scope = ?";
        let find = move |tx: &mut Tx| {
            query_grants(tx, condition, params![tx.process_id, key.conversation, key.agent_session, key.scope])
        };
        self.store.read(find).await
    }

    /// Returns the grants of all sessions, oldest first.
    pub(crate) async fn list_grants(self) -> Result<Vec<Grant>> {
        self.store.read(move |tx| query_grants(tx, "grants.queue = ?", [self.queue])).await
    }

    /// Deletes the grant `id`, or all grants if `id` is `None`. Returns their number. Each is logged as
    /// `record`, followed by its description.
    pub(crate) async fn revoke_grants(self, id: Option<i64>, record: AuditRecord) -> Result<usize> {
        let revoke = move |tx: &mut Tx| {
            let delete = "DELETE FROM grants WHERE queue = ? AND coalesce(id = ?, TRUE) RETURNING id, description";
            let revoked: Vec<(i64, String)> = tx.query_rows(delete, params![self.queue, id], |row| row.try_into())?;
            for (id, description) in &revoked {
                let detail = format!("{} grant {id}: {description}", record.detail);
                tx.record_audit(&AuditRecord {
                    detail,
                    actor: record.actor.clone(),
                    chat: record.chat.clone(),
                    ..record
                })?;
            }
            Ok(revoked.len())
        };
        self.store.write(revoke).await
    }

    /// Deletes this process's grants for `conversation`, except those of `agent_session`.
    pub(crate) async fn end_other_sessions(self, conversation: String, agent_session: String) -> Result<()> {
        let delete = "DELETE FROM grants WHERE session = ? AND conversation = ? AND agent_session != ?";
        self.store.write(move |tx| tx.execute(delete, params![tx.process_id, conversation, agent_session])).await
    }
}

fn query_grants(tx: &Tx, condition: &str, params: impl Params) -> SqlResult<Vec<Grant>> {
    let query = format!(
        "SELECT grants.id, name, description, approver_id, approver_name
         FROM grants JOIN processes ON session = processes.id WHERE {condition} ORDER BY grants.id"
    );
    tx.query_rows(&query, params, |row| {
        let (id, session_name, description, approver_id, approver_name) = row.try_into()?;
        Ok(Grant { id, session_name, description, approver_id, approver_name })
    })
}

impl Tx<'_> {
    /// Adds `grant` to the process that opened `prompt_id`, and returns its ID.
    pub(super) fn insert_grant(&self, queue: QueueId, prompt_id: PromptId, grant: &NewGrant) -> SqlResult<i64> {
        let NewGrant { key, description, approver_id, approver_name } = grant;
        self.query_value(
            "INSERT INTO grants (queue, session, conversation, agent_session, scope, description, approver_id,
                                 approver_name)
             SELECT ?, session, ?, ?, ?, ?, ?, ? FROM prompts WHERE id = ? RETURNING id",
            params![
                queue,
                key.conversation,
                key.agent_session,
                key.scope,
                description,
                approver_id,
                approver_name,
                prompt_id
            ],
        )
    }
}
