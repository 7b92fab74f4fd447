//! Each chat's binding to a project, and its owner.

use rusqlite::{Row, params};

use crate::event::inbound::ChatClaim;
use crate::model::process::WaitReason;
use crate::model::routing::{ChatBinding, Session};
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::Result;
use crate::store::sql::sql;

define_handle!(QueueStore::chats -> Chats);

impl Chats<'_> {
    /// Returns the effective binding of `chat`, which is `parent` or one of its threads.
    pub(crate) async fn get_binding(self, chat: String, parent: String) -> Result<ChatBinding> {
        let resolve = move |tx: &mut Tx| {
            let (own, parent) = (tx.get_binding(self.queue, &chat)?, tx.get_binding(self.queue, &parent)?);
            Ok(if parent.is_bound && !own.is_bound { ChatBinding { session: own.session, ..parent } } else { own })
        };
        self.store.read(resolve).await
    }

    /// Returns why no running session takes the events of `chat`.
    pub(crate) async fn find_wait_reason(self, chat: String) -> Result<Option<WaitReason>> {
        self.store.read(move |tx| tx.find_wait_reason(self.queue, &chat)).await
    }

    /// Assigns `chat` and its unrouted events to `session`.
    pub(crate) async fn assign_chat(self, chat: String, session: Session, should_bind: bool) -> Result<()> {
        let assign = move |tx: &mut Tx| {
            tx.execute(
                sql!("INSERT INTO chats (queue, chat, project, binding, at)
                      VALUES (?, ?, ?3, iif(?," BOUND "," UNBOUND "), ?)
                      ON CONFLICT DO UPDATE SET project = ?3, binding = excluded.binding"),
                params![self.queue, chat, session.project, should_bind, tx.now.truncate_to_day()],
            )?;
            tx.assign_chats(self.queue, Some(&chat), &session)?;
            tx.route_unrouted_events(self.queue)
        };
        self.store.write(assign).await
    }

    pub(crate) async fn unbind_chat(self, chat: String) -> Result<()> {
        let update = sql!("UPDATE chats SET binding =" UNBOUND "WHERE queue = ? AND chat = ?");
        self.store.write(move |tx| tx.execute(update, params![self.queue, chat])).await
    }

    /// Copies the binding of a chat whose ID has changed.
    pub(crate) async fn migrate_chat(self, old_id: String, new_id: String) -> Result<()> {
        let copy = "INSERT OR IGNORE INTO chats (queue, chat, project, session, binding, at)
                    SELECT queue, ?, project, session, binding, at FROM chats WHERE queue = ? AND chat = ?";
        self.store.write(move |tx| tx.execute(copy, params![new_id, self.queue, old_id])).await
    }

    pub async fn get_claim(self, chat: String) -> Result<Option<ChatClaim>> {
        let query = "SELECT owner, label FROM chats WHERE queue = ? AND chat = ? AND owner IS NOT NULL";
        let map_row = |row: &Row| Ok(ChatClaim { owner: row.get(0)?, label: row.get(1)? });
        self.store.read(move |tx| tx.query_row(query, params![self.queue, chat], map_row)).await
    }
}
