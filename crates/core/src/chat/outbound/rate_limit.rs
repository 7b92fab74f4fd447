//! Limits the rate of messages to each chat.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// Allows a reply of the maximum length to be sent without delay.
const BURST_SIZE: u32 = 10;

/// Holds a deadline for each key, which each message advances.
#[derive(Default)]
pub(super) struct RateLimiter(Mutex<HashMap<String, Instant>>);

impl RateLimiter {
    pub async fn wait_for_slot(&self, key: &str, send_interval: Duration) {
        let now = Instant::now();
        let deadline = {
            let mut deadlines = self.0.lock();
            deadlines.retain(|_, deadline| *deadline > now);
            let deadline = deadlines.entry(key.to_owned()).or_insert(now);
            *deadline += send_interval;
            *deadline
        };
        if deadline > now + send_interval * BURST_SIZE {
            sleep_until(deadline - send_interval * BURST_SIZE).await;
        }
    }
}
