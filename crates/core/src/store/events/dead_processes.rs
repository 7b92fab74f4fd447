//! Unregisters processes that have exited, and reroutes their events.

use crate::model::ids::{ProcessId, QueueId};
use crate::state::lock;
use crate::store::engine::transaction::Tx;
use crate::store::error::SqlResult;
use crate::store::sql::sql;

impl Tx<'_> {
    pub(in crate::store) fn remove_dead_processes(&mut self) -> SqlResult<()> {
        // If this process's lock file is missing, `run/` was deleted, and a missing file proves nothing.
        if self.process_id != ProcessId::default() && !lock::is_process_alive(self.state, self.process_id) {
            return Ok(());
        }
        let mut dead_ids: Vec<ProcessId> =
            self.query_column("SELECT id FROM processes WHERE id != ?", [self.process_id])?;
        dead_ids.retain(|&id| !lock::is_process_alive(self.state, id));
        self.should_notify |= !dead_ids.is_empty();
        // All are unregistered before any event is rerouted, so that no event is assigned to another dead process.
        let mut queues = dead_ids.iter().map(|&id| self.unregister_process(id)).collect::<SqlResult<Vec<_>>>()?;
        dead_ids.into_iter().for_each(|id| lock::remove_lock_file(self.state, id));
        queues.sort();
        queues.dedup();
        queues.into_iter().flatten().try_for_each(|queue| self.route_unrouted_events(queue))
    }

    /// Unassigns the process's queued events and expires its prompts. Returns its queue if it was a session.
    pub(in crate::store) fn unregister_process(&self, id: ProcessId) -> SqlResult<Option<QueueId>> {
        self.execute(sql!("UPDATE events SET session =" NO_SESSION "WHERE status =" QUEUED "AND session = ?"), [id])?;
        self.execute("UPDATE prompts SET expires = 0 WHERE session = ?", [id])?;
        self.query_optional("DELETE FROM processes WHERE id = ? RETURNING iif(role = 'session', queue, NULL)", [id])
            .map(Option::flatten)
    }
}
