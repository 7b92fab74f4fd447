//! Enforces the rate limits from Discord's response headers. Discord bans an IP address after too many 429 responses.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::header::HeaderMap;
use sluice_core::chat::AdapterError;
use sluice_core::chat::http::parse_seconds_header;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep};

/// Discord allows a bot 50 requests per second, across all of its processes.
const MAX_REQUESTS_PER_SECOND: usize = 40;
const SECOND: Duration = Duration::from_secs(1);
/// A longer delay is returned to core, which authorizes the request again after it.
const MAX_INLINE_DELAY: Duration = Duration::from_secs(2);
const MAX_BLOCK_DURATION: Duration = Duration::from_hours(24);

/// A route, or a bucket that several routes share, with a channel or guild ID.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BucketKey {
    pub route: String,
    pub resource: String,
}

#[derive(Default)]
pub struct RateLimiter(Mutex<RateLimiterState>);

#[derive(Default)]
struct RateLimiterState {
    /// Serializes the requests of a bucket, because only a response says whether another request may follow.
    bucket_locks: HashMap<BucketKey, Arc<tokio::sync::Mutex<()>>>,
    /// The `X-RateLimit-Bucket` value of each route.
    bucket_names: HashMap<String, String>,
    blocked_until: HashMap<BucketKey, Instant>,
    globally_blocked_until: Option<Instant>,
    /// Discord counts a request at an unknown time before the response, so it counts here until a second after that.
    in_flight_count: usize,
    response_times: VecDeque<Instant>,
}

impl RateLimiterState {
    fn resolve_bucket(&self, key: &BucketKey) -> BucketKey {
        BucketKey { route: self.bucket_names.get(&key.route).unwrap_or(&key.route).clone(), ..key.clone() }
    }

    /// Counts a request, or returns the required delay.
    fn try_start_request(&mut self, key: &BucketKey, now: Instant) -> Result<(), Duration> {
        self.blocked_until.retain(|_, deadline| *deadline > now);
        self.response_times.retain(|&time| time + SECOND > now);
        let is_window_full = self.in_flight_count + self.response_times.len() >= MAX_REQUESTS_PER_SECOND;
        let window_deadline = is_window_full.then(|| *self.response_times.front().unwrap_or(&now) + SECOND);
        let bucket_deadline = self.blocked_until.get(&self.resolve_bucket(key)).copied();
        match bucket_deadline.max(window_deadline).max(self.globally_blocked_until) {
            Some(deadline) if deadline > now => Err(deadline - now),
            _ => {
                self.in_flight_count += 1;
                Ok(())
            }
        }
    }

    fn finish_request(&mut self, now: Instant) {
        self.in_flight_count -= 1;
        self.response_times.push_back(now);
    }
}

/// Allows one request.
pub struct Permit<'a> {
    state: &'a Mutex<RateLimiterState>,
    key: BucketKey,
    _bucket_guard: OwnedMutexGuard<()>,
}

impl RateLimiter {
    pub async fn acquire_permit(&self, key: BucketKey) -> Result<Permit<'_>, AdapterError> {
        let bucket_lock = {
            let mut state = self.0.lock();
            state.bucket_locks.retain(|_, lock| Arc::strong_count(lock) > 1);
            let bucket = state.resolve_bucket(&key);
            state.bucket_locks.entry(bucket).or_default().clone()
        };
        let bucket_guard = bucket_lock.lock_owned().await;
        loop {
            let result = self.0.lock().try_start_request(&key, Instant::now());
            match result {
                Ok(()) => return Ok(Permit { state: &self.0, key, _bucket_guard: bucket_guard }),
                Err(delay) if delay > MAX_INLINE_DELAY => return Err(AdapterError::RateLimited(delay)),
                Err(delay) => sleep(delay).await,
            }
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.state.lock().finish_request(Instant::now());
    }
}

impl Permit<'_> {
    pub fn record_headers(&self, headers: &HeaderMap) {
        let get_header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        if let Some(bucket_name) = get_header("x-ratelimit-bucket") {
            self.state.lock().bucket_names.insert(self.key.route.clone(), bucket_name.to_owned());
        }
        if get_header("x-ratelimit-remaining") == Some("0")
            && let Some(seconds) = parse_seconds_header(headers, "x-ratelimit-reset-after")
            && let Ok(reset_after) = Duration::try_from_secs_f64(seconds)
        {
            self.block_requests(reset_after, false);
        }
    }

    /// Blocks this bucket for `duration`, or every bucket if `is_global`.
    pub fn block_requests(&self, duration: Duration, is_global: bool) {
        let (mut state, deadline) = (self.state.lock(), Instant::now() + duration.min(MAX_BLOCK_DURATION));
        if is_global {
            state.globally_blocked_until = Some(deadline);
        } else {
            let bucket = state.resolve_bucket(&self.key);
            state.blocked_until.insert(bucket, deadline);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_key(route: &str, resource: &str) -> BucketKey {
        BucketKey { route: route.into(), resource: resource.into() }
    }

    #[test]
    fn exhausted_bucket_delays_only_its_routes_and_channel() {
        let (mut state, now) = (RateLimiterState::default(), Instant::now());
        state.bucket_names.extend(["send", "edit"].map(|route| (route.into(), "shared".into())));
        state.blocked_until.insert(make_key("shared", "1"), now + SECOND);
        let requests = [("send", "1"), ("edit", "1"), ("send", "2"), ("react", "1")];
        let delays = requests.map(|(route, channel)| state.try_start_request(&make_key(route, channel), now).err());
        assert_eq!(delays, [Some(SECOND), Some(SECOND), None, None]);
        assert_eq!(state.try_start_request(&make_key("send", "1"), now + SECOND), Ok(()));
    }

    #[test]
    fn try_start_request_enforces_requests_per_second() {
        let (mut state, now, key) = (RateLimiterState::default(), Instant::now(), make_key("send", "1"));
        let count_started = |state: &mut RateLimiterState, time| {
            (0..100).filter(|_| state.try_start_request(&key, time).is_ok()).count()
        };
        assert_eq!([now, now + SECOND].map(|time| count_started(&mut state, time)), [MAX_REQUESTS_PER_SECOND, 0]);
        (0..10).for_each(|_| state.finish_request(now + SECOND));
        assert_eq!([now + SECOND * 3 / 2, now + SECOND * 2].map(|time| count_started(&mut state, time)), [0, 10]);
    }
}
