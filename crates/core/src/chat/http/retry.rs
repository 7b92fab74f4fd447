//! Retries of platform requests.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::chat::model::error::AdapterError;
use crate::sys::backoff::Backoff;

const MAX_ATTEMPTS: u32 = 5;
/// The maximum total time for which rate limits may delay one request.
const RATE_LIMIT_TIMEOUT: Duration = Duration::from_secs(300);

/// Retries a request that is safe to repeat after rate limits, transient errors and indeterminate errors.
pub fn retry_idempotent<T, F: Future<Output = Result<T, AdapterError>>>(
    send_request: impl FnMut() -> F,
) -> impl Future<Output = Result<T, AdapterError>> {
    retry_request(true, send_request)
}

/// Retries after rate limits and transient errors, and after indeterminate errors only if `is_repeatable`.
pub async fn retry_request<T, F: Future<Output = Result<T, AdapterError>>>(
    is_repeatable: bool,
    mut send_request: impl FnMut() -> F,
) -> Result<T, AdapterError> {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
    let (deadline, mut attempt_count) = (Instant::now() + RATE_LIMIT_TIMEOUT, 1);
    loop {
        match send_request().await {
            Err(AdapterError::RateLimited(delay)) if Instant::now() + delay < deadline => {
                sleep(delay).await;
                continue;
            }
            Err(AdapterError::Transient(_)) if attempt_count < MAX_ATTEMPTS => {}
            Err(AdapterError::Indeterminate(_)) if attempt_count < MAX_ATTEMPTS && is_repeatable => {}
            result => return result,
        }
        attempt_count += 1;
        backoff.sleep().await;
    }
}
