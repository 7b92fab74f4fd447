//! Detects jumps of the wall clock, by comparing it with the time since boot, which includes system sleep.

use std::time::{Instant, SystemTime, UNIX_EPOCH};

use sysinfo::System;

/// A smaller change is not a jump. The uptime has a resolution of one second.
pub const JUMP_THRESHOLD_MILLIS: i64 = 10_000;

/// Identifies the current boot. Only Linux has such an ID.
pub fn get_boot_id() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// Returns the time of the boot by the current wall clock, in milliseconds. It changes only when that clock does.
pub fn get_boot_time() -> Option<i64> {
    let uptime_seconds = i64::try_from(System::uptime().ok()?).ok()?;
    Some(get_wall_time() - uptime_seconds * 1000)
}

fn get_wall_time() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as i64)
}

/// Detects the jumps that happen while this process runs.
#[derive(Debug)]
pub struct JumpDetector {
    checked_at: Instant,
    wall_time: i64,
    boot_time: Option<i64>,
}

impl JumpDetector {
    pub fn new() -> Self {
        Self { checked_at: Instant::now(), wall_time: get_wall_time(), boot_time: get_boot_time() }
    }

    /// Returns how many milliseconds the wall clock has jumped forward since the previous call. Usually zero.
    pub fn take_jump(&mut self) -> i64 {
        let expected_time = self.wall_time + self.checked_at.elapsed().as_millis() as i64;
        if (get_wall_time() - expected_time).abs() < JUMP_THRESHOLD_MILLIS {
            return 0;
        }
        // `Instant` does not advance during system sleep, so only the boot time distinguishes sleep from a jump.
        let previous = std::mem::take(self);
        let jump = self.boot_time.zip(previous.boot_time).map_or(0, |(current, previous)| current - previous);
        if jump.abs() < JUMP_THRESHOLD_MILLIS / 2 { 0 } else { jump }
    }
}

impl Default for JumpDetector {
    fn default() -> Self {
        Self::new()
    }
}
