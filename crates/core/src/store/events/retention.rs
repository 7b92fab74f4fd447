//! Keeps the history and `inbox/` within their limits. A queued event is never pruned.
//!
//! Pruning runs during inserts and at process start, so it needs no timer.

use std::fs;
use std::time::Duration;

use rusqlite::params;

use crate::model::ids::EventId;
use crate::model::time::Timestamp;
use crate::state::inbox::InboxFile;
use crate::state::limits::Limits;
use crate::store::engine::transaction::Tx;
use crate::store::error::SqlResult;
use crate::store::sql::sql;

const HOUR: Duration = Duration::from_hours(1);
/// Longer than the retry period of any sender.
const DEDUP_KEY_TTL: Duration = Duration::from_hours(30 * 24);
const MAX_DEDUP_KEYS: u32 = 1_000_000;
const CHAT_TTL: Duration = Duration::from_hours(365 * 24);
const MAX_REJECTIONS: u32 = 1_000;
/// The maximum number of inserts between two prunings by count.
const PRUNE_INTERVAL: u64 = 256;
const FULL_SCAN: u64 = u64::MAX;

impl Tx<'_> {
    pub(super) fn prune_all(&mut self, limits: &Limits) -> SqlResult<()> {
        self.prune_by_age(limits)?;
        self.prune_by_count(limits, FULL_SCAN)?;
        self.trim_inbox(limits.inbox_bytes, EventId::default())
    }

    /// `unpruned_count` events were inserted since the last pruning by count. The last by age was at `pruned_at`.
    pub(super) fn prune_if_due(
        &mut self,
        limits: &Limits,
        unpruned_count: u64,
        pruned_at: Timestamp,
        has_new_files: bool,
    ) -> SqlResult<()> {
        // The absolute difference, because the clock may have been set back.
        if self.now.duration_since(pruned_at).max(pruned_at.duration_since(self.now)) > HOUR.min(limits.log_age) {
            self.prune_by_age(limits)?;
            self.prune_by_count(limits, FULL_SCAN)?;
        } else if unpruned_count > (limits.log_events / 100).min(PRUNE_INTERVAL) {
            // Older events that had to be retained wait for the next full scan, so that they cost an insert nothing.
            self.prune_by_count(limits, unpruned_count + PRUNE_INTERVAL)?;
        }
        if has_new_files { self.trim_inbox(limits.inbox_bytes, EventId::default()) } else { Ok(()) }
    }

    /// Examines only the newest `scan_length` IDs that exceed the limit.
    fn prune_by_count(&mut self, limits: &Limits, scan_length: u64) -> SqlResult<()> {
        let update = "UPDATE counters SET pruned_event = last_event RETURNING last_event - ?";
        let max_id: i64 = self.query_value(update, [limits.log_events])?;
        let min_id = max_id.saturating_sub_unsigned(scan_length);
        // The model may be about to read the files of a recently sent event.
        self.execute(
            sql!("DELETE FROM events WHERE id BETWEEN ? AND ? AND status !=" QUEUED
                 "AND (changed_at < ? OR NOT EXISTS (SELECT 1 FROM files WHERE event = id))"),
            params![min_id, max_id, self.now.minus(HOUR)],
        )?;
        self.execute("DELETE FROM dedup_keys WHERE id <= (SELECT max(id) FROM dedup_keys) - ?", [MAX_DEDUP_KEYS])?;
        self.delete_event_details(min_id, max_id)
    }

    fn prune_by_age(&mut self, limits: &Limits) -> SqlResult<()> {
        let cutoff = self.now.minus(limits.log_age);
        self.execute("UPDATE counters SET pruned_at = ?", [self.now])?;
        // IDs increase with time, so the scan ends at the first event after `cutoff`.
        let first_recent_id: i64 = self.query_value(
            "SELECT coalesce((SELECT id FROM events WHERE at >= ? ORDER BY id LIMIT 1),
                             (SELECT last_event + 1 FROM counters))",
            [cutoff],
        )?;
        let delete = sql!("DELETE FROM events WHERE id < ? AND status !=" QUEUED "AND changed_at < ?");
        self.execute(delete, params![first_recent_id, cutoff])?;
        self.execute("DELETE FROM rejections WHERE at < ?", [cutoff])?;
        self.execute("DELETE FROM audit_records WHERE at < ?", [self.now.minus(limits.audit_age)])?;
        self.execute("DELETE FROM coalescing_groups WHERE NOT EXISTS (SELECT 1 FROM events WHERE id = carrier)", [])?;
        self.execute("DELETE FROM outbox WHERE changed_at < ? AND status != 'queued'", [cutoff])?;
        self.execute("DELETE FROM relay_messages WHERE at < ? AND kind IN ('response', 'stop')", [cutoff])?;
        self.execute("DELETE FROM relay_origins WHERE at < ?", [self.now.minus(CHAT_TTL)])?;
        self.execute("DELETE FROM published_events WHERE at < ?", [cutoff])?;
        // The row remains, so that a reply to an old message is still routed to its project.
        self.execute("UPDATE sent_messages SET text = '' WHERE at < ? AND text != ''", [cutoff])?;
        self.execute("DELETE FROM prompts WHERE expires < ? AND messages IS NULL", [self.now.minus(24 * HOUR)])?;
        self.execute(
            "DELETE FROM dedup_keys WHERE id < coalesce((SELECT id FROM dedup_keys WHERE at >= ? ORDER BY id LIMIT 1),
                                                        (SELECT max(id) + 1 FROM dedup_keys))",
            [self.now.minus(DEDUP_KEY_TTL)],
        )?;
        self.execute(sql!("DELETE FROM chats WHERE at < ? AND binding !=" BOUND), [self.now.minus(CHAT_TTL)])?;
        self.delete_event_details(0, first_recent_id)?;
        self.delete_untracked_files()
    }

    /// Deletes the oldest dequeued events that have files, except `excluded`, until the files fit in `max_bytes`.
    pub(super) fn trim_inbox(&mut self, max_bytes: u64, excluded: EventId) -> SqlResult<()> {
        let mut total_bytes: u64 = self.query_value("SELECT file_bytes FROM counters", [])?;
        while total_bytes > max_bytes {
            let query = sql!("SELECT event FROM files JOIN events ON event = id
                              WHERE status !=" QUEUED "AND id != ? ORDER BY event LIMIT 1");
            let Some(event) = self.query_optional::<EventId>(query, [excluded])? else { break };
            self.execute("DELETE FROM events WHERE id = ?", [event])?;
            let delete = "DELETE FROM files WHERE event = ? RETURNING name, bytes";
            for (name, bytes) in self.query_rows(delete, [event], |row| <(String, u64)>::try_from(row))? {
                total_bytes -= bytes;
                self.files_to_delete.push(name);
            }
        }
        Ok(())
    }

    pub(super) fn trim_rejections(&self) -> SqlResult<()> {
        if self.query_value::<u32>("SELECT count(*) FROM rejections", [])? > MAX_REJECTIONS {
            let delete = "DELETE FROM rejections WHERE rowid IN (SELECT rowid FROM rejections ORDER BY at LIMIT ?)";
            self.execute(delete, [MAX_REJECTIONS / 10])?;
        }
        Ok(())
    }

    /// Deletes the files and transitions of the deleted events from `min_id` to `max_id`.
    fn delete_event_details(&mut self, min_id: i64, max_id: i64) -> SqlResult<()> {
        const CONDITION: &str = "event BETWEEN ? AND ? AND NOT EXISTS (SELECT 1 FROM events WHERE id = event)";
        self.execute(&format!("DELETE FROM event_transitions WHERE {CONDITION}"), [min_id, max_id])?;
        let delete = format!("DELETE FROM files WHERE {CONDITION} RETURNING name");
        let names: Vec<String> = self.query_column(&delete, [min_id, max_id])?;
        self.files_to_delete.extend(names);
        Ok(())
    }

    /// Deletes the files that a process created before it crashed without storing their event.
    fn delete_untracked_files(&mut self) -> SqlResult<()> {
        // The events of a quarantined store may reference them.
        if !self.state.list_quarantined_stores().is_empty() {
            return Ok(());
        }
        for entry in fs::read_dir(self.state.inbox()).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(InboxFile::PREFIX)
                && !self.query_value::<bool>("SELECT EXISTS (SELECT 1 FROM files WHERE name = ?)", [&name])?
                && let Ok(modified) = entry.metadata().and_then(|metadata| metadata.modified())
                && self.now.duration_since(modified.into()) > HOUR
            {
                self.files_to_delete.push(name);
            }
        }
        Ok(())
    }
}
