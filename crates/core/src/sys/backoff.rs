//! Exponential backoff between retries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Doubles the delay from `min_delay` up to `max_delay`, with jitter and no retry limit.
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
    max_delay: Duration,
}

impl Backoff {
    pub fn new(min_delay: Duration, max_delay: Duration) -> Self {
        let builder = ExponentialBuilder::new().with_min_delay(min_delay).with_max_delay(max_delay);
        let builder = builder.with_jitter().without_max_times();
        Self { builder, delays: builder.build(), max_delay }
    }

    /// For local errors that are cheap to retry, such as a port in use or a full disk.
    pub fn for_local_errors() -> Self {
        Self::new(Duration::from_millis(10), Duration::from_secs(1))
    }

    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().map_or(self.max_delay, |delay| delay.min(self.max_delay))
    }

    pub async fn sleep(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    pub fn reset(&mut self) {
        self.delays = self.builder.build();
    }
}
