//! The limits of the queue, the history and `inbox/`.

use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;

use crate::state::env::Env;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The maximum number of pending events in one queue.
    pub queue_events: u64,
    /// Their maximum total size, including files.
    pub queue_bytes: u64,
    /// The maximum number of dequeued events, and of replies, in the history.
    pub log_events: u64,
    pub log_age: Duration,
    pub audit_age: Duration,
    /// Defaults to twice `queue_bytes`, so that the files of a full queue are retained after delivery.
    pub inbox_bytes: u64,
}

impl Limits {
    pub fn from_env(env: &Env) -> Result<Self> {
        let parse_size = |key, default: ByteSize| {
            env.get_parsed(key, ByteSize::from_str).map(|value| value.unwrap_or(default).as_u64())
        };
        // SQLite's integers are signed.
        let parse_count =
            |key, default| env.get_parsed(key, u32::from_str).map(|value| value.map_or(default, u64::from));
        let parse_age = |key, default_days: u64| {
            let age = env.get_parsed(key, humantime::parse_duration)?;
            anyhow::Ok(age.unwrap_or(Duration::from_hours(default_days * 24)))
        };
        Ok(Self {
            queue_events: parse_count("SLUICE_QUEUE_EVENTS", 100_000)?,
            queue_bytes: parse_size("SLUICE_QUEUE_SIZE", ByteSize::gb(1))?,
            log_events: parse_count("SLUICE_LOG_EVENTS", 100_000)?,
            log_age: parse_age("SLUICE_LOG_AGE", 7)?,
            audit_age: parse_age("SLUICE_AUDIT_AGE", 90)?,
            inbox_bytes: parse_size("SLUICE_INBOX_SIZE", ByteSize::gb(2))?,
        })
    }
}
