//! Keeps the age of waiting events and prompts unchanged when the wall clock jumps.

use rusqlite::params;

use crate::store::engine::transaction::Tx;
use crate::store::error::SqlResult;
use crate::store::sql::sql;
use crate::sys::clock::{self, JUMP_THRESHOLD_MILLIS};

impl Tx<'_> {
    /// Compares the boot time with the one that the stored timestamps are relative to, and shifts them by the
    /// difference. `is_same_boot` is true if this process has already done so. Otherwise only a boot ID proves that
    /// the difference is not due to a reboot.
    pub(super) fn compensate_clock_jump(&mut self, is_same_boot: bool) -> SqlResult<()> {
        let (Some(boot_time), boot_id) = (clock::get_boot_time(), clock::get_boot_id()) else { return Ok(()) };
        let stored: Option<(i64, Option<String>)> =
            self.query_row("SELECT boot_time, boot_id FROM counters", [], |row| row.try_into())?;
        let (stored_time, stored_id) = stored.unwrap_or_default();
        let jump = boot_time - stored_time;
        if jump.abs() < JUMP_THRESHOLD_MILLIS / 2 && stored_id == boot_id {
            return Ok(());
        }
        if stored_time != 0 && stored_id == boot_id && (is_same_boot || boot_id.is_some()) {
            tracing::info!("The system clock has jumped by {} s. Adjusting the waiting events", jump / 1000);
            self.execute(sql!("UPDATE events SET at = at + ?1, expires = expires + ?1 WHERE status =" QUEUED), [jump])?;
            self.execute("UPDATE prompts SET expires = expires + ? WHERE expires > 0", [jump])?;
            self.should_notify = true;
        }
        self.execute("UPDATE counters SET boot_time = ?, boot_id = ?", params![boot_time, boot_id])
    }
}
