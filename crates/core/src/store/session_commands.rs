//! Chat commands for a session, which are stored until that session takes them.

use std::ops::RangeInclusive;

use rusqlite::params;

use crate::model::ids::{EventId, ProcessId};
use crate::model::time::Timestamp;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::Result;

#[derive(Default)]
pub(crate) struct SessionCommand {
    /// Lower case, without a prefix.
    pub name: String,
    pub arguments: String,
    pub chat_address: String,
    pub sender_id: String,
    pub is_direct: bool,
    /// When the command was sent, by the platform's clock.
    pub at: Timestamp,
    /// Set by a Stop button, which applies only to its own turn.
    pub turn_key: Option<String>,
}

pub(crate) struct TakenCommand {
    pub command: SessionCommand,
    /// The events that were stored after the command.
    pub later_events: RangeInclusive<EventId>,
}

define_handle!(QueueStore::session_commands -> SessionCommands);

impl SessionCommands<'_> {
    /// Stores `command` and `dedup_key` in one transaction. Returns false, and stores nothing, if the key exists.
    pub(crate) async fn insert_command(
        self,
        session: ProcessId,
        command: SessionCommand,
        dedup_key: Option<String>,
    ) -> Result<bool> {
        let SessionCommand { name, arguments, chat_address, sender_id, is_direct, at, turn_key } = command;
        let insert = move |tx: &mut Tx| {
            if let Some(key) = dedup_key
                && !tx.insert_dedup_key(self.queue, &key, EventId::default())?
            {
                return Ok(false);
            }
            tx.should_notify = true;
            tx.execute_and_check(
                "INSERT INTO session_commands SELECT NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, last_event FROM counters",
                params![self.queue, session, name, arguments, chat_address, sender_id, is_direct, at, turn_key],
            )
        };
        self.store.write(insert).await
    }

    /// Removes and returns the commands for this session, oldest first.
    pub(crate) async fn take_own_commands(self) -> Result<Vec<TakenCommand>> {
        self.take_commands("queue = ?1 AND session = ?2").await
    }

    /// Removes and returns the commands whose session has exited, oldest first.
    pub(crate) async fn take_orphaned_commands(self) -> Result<Vec<TakenCommand>> {
        self.take_commands("queue = ?1 AND session != ?2 AND session NOT IN (SELECT id FROM processes)").await
    }

    /// In `condition`, `?1` is the queue and `?2` is this process.
    async fn take_commands(self, condition: &'static str) -> Result<Vec<TakenCommand>> {
        let exists = format!("SELECT EXISTS (SELECT 1 FROM session_commands WHERE {condition})");
        if !self.store.read(move |tx| tx.query_value(&exists, params![self.queue, tx.process_id])).await? {
            return Ok(Vec::new());
        }
        let take = move |tx: &mut Tx| {
            let last_id: EventId = tx.query_value("SELECT last_event FROM counters", [])?;
            let query = format!(
                "SELECT name, arguments, chat_address, sender_id, is_direct, at, turn_key, last_event + 1
                 FROM session_commands WHERE {condition} ORDER BY id"
            );
            let commands = tx.query_rows(&query, params![self.queue, tx.process_id], |row| {
                let (name, arguments, chat_address, sender_id, is_direct, at, turn_key, first_id) = row.try_into()?;
                let command = SessionCommand { name, arguments, chat_address, sender_id, is_direct, at, turn_key };
                Ok(TakenCommand { command, later_events: first_id..=last_id })
            })?;
            tx.execute(&format!("DELETE FROM session_commands WHERE {condition}"), params![self.queue, tx.process_id])?;
            Ok(commands)
        };
        self.store.write(take).await
    }
}
