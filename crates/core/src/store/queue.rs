//! One queue's sessions, receiver and clock skew.

use rusqlite::params;

use crate::model::routing::Session;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::Result;

define_handle!(QueueStore::queue -> Queue);

impl Queue<'_> {
    /// Returns the longest-running session first.
    pub async fn list_sessions(self) -> Result<Vec<Session>> {
        self.store.read(move |tx| tx.list_sessions(self.queue)).await
    }

    /// Records that this session's host runs again, and routes the events that waited for it.
    pub(crate) async fn resume_session(self) -> Result<()> {
        let resume = move |tx: &mut Tx| {
            tx.execute("UPDATE processes SET is_suspended = FALSE WHERE id = ?", [tx.process_id])?;
            tx.route_unrouted_events(self.queue)
        };
        self.store.write(resume).await
    }

    /// Records that this process holds the queue's receiver lock.
    pub(crate) async fn register_receiver(self) -> Result<()> {
        let register = move |tx: &mut Tx| {
            tx.remove_dead_processes()?;
            let update =
                "UPDATE processes SET receiver = (id = ?), receiving = NULL, listen_address = NULL WHERE queue = ?";
            tx.execute(update, params![tx.process_id, self.queue])
        };
        self.store.write(register).await
    }

    /// Records that the platform's clock is `skew_millis` ahead of the local clock.
    pub(crate) async fn set_clock_skew(self, skew_millis: i64) -> Result<()> {
        let update = "UPDATE queues SET clock_skew = ? WHERE id = ?";
        self.store.write(move |tx| tx.execute(update, params![skew_millis, self.queue])).await
    }
}
