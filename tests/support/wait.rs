//! Polling and timeouts.

use std::time::Duration;

/// Only a failing test reaches this timeout.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Calls `probe` until it returns a value. The interval doubles, because many probes spawn a process.
pub async fn wait_for_value<T>(description: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    run_with_timeout(description, async {
        let mut interval = MIN_POLL_INTERVAL;
        loop {
            if let Some(value) = probe().await {
                return value;
            }
            tokio::time::sleep(interval).await;
            interval = MAX_POLL_INTERVAL.min(interval * 2);
        }
    })
    .await
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_for_value(description, async || condition().await.then_some(())).await;
}

pub async fn run_with_timeout<T>(description: &str, future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(TEST_TIMEOUT, future).await;
    result.unwrap_or_else(|_| panic!("timed out waiting for {description}"))
}
