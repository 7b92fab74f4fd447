//! The last check before delivery, for events that may have been discarded or superseded since they were read.

use rusqlite::params;

use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::records::StoredEvent;
use crate::store::sql::sql;

define_handle!(Store::claims -> Claims);

impl Claims<'_> {
    /// Removes the events that are no longer queued for this session, and replaces each superseded event with its
    /// carrier. No later event is merged into the returned ones.
    pub(crate) async fn claim_events(self, events: Vec<StoredEvent>) -> Result<Vec<StoredEvent>> {
        let claim_all =
            move |tx: &mut Tx| events.into_iter().filter_map(|event| claim_event(tx, event).transpose()).collect();
        self.store.write(claim_all).await
    }
}

fn claim_event(tx: &Tx, event: StoredEvent) -> SqlResult<Option<StoredEvent>> {
    if !event.is_coalescible {
        let query = sql!("SELECT EXISTS (SELECT 1 FROM events WHERE id = ? AND session = ? AND status =" QUEUED ")");
        return Ok(tx.query_value::<bool>(query, params![event.id, tx.process_id])?.then_some(event));
    }
    let clauses = sql!("WHERE id = coalesce((SELECT carrier FROM coalescing_groups
                                             WHERE id = (SELECT coalescing_group FROM events WHERE id = ?1)), ?1)
                          AND session = ?2 AND status =" QUEUED);
    let query = format!("{} {clauses}", StoredEvent::SELECT);
    let carrier = tx.query_row(&query, params![event.id, tx.process_id], StoredEvent::from_row)?;
    if let Some(carrier) = &carrier {
        tx.write_deferred_files(carrier.id)?;
        let update = "UPDATE coalescing_groups SET dispatched_at = ?
                      WHERE id = (SELECT coalescing_group FROM events WHERE id = ?)";
        tx.execute(update, params![tx.now, carrier.id])?;
    }
    Ok(carrier)
}
