//! Limits the open connections. At the limit, a new connection evicts the one that has been idle longest.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;

use crate::rejection::Rejection;

const MAX_SUBSCRIBERS_PER_SENDER: usize = 256;

/// A request extension, with which a handler prevents the eviction of its connection.
#[derive(Clone, Default)]
pub struct Connection(Arc<ConnectionState>);

#[derive(Default)]
struct ConnectionState {
    is_pinned: AtomicBool,
    /// Set by each authenticated request, and cleared when eviction skips the connection.
    was_used: AtomicBool,
}

pub struct ConnectionPin(Connection);

impl Connection {
    /// Prevents eviction until the result is dropped. Only for an authenticated request whose body has been read, so
    /// that a slow client can't keep a connection.
    pub fn pin(&self) -> ConnectionPin {
        self.0.is_pinned.store(true, Ordering::Relaxed);
        self.0.was_used.store(true, Ordering::Relaxed);
        ConnectionPin(self.clone())
    }
}

impl Drop for ConnectionPin {
    fn drop(&mut self) {
        self.0.0.is_pinned.store(false, Ordering::Relaxed);
        self.0.0.was_used.store(true, Ordering::Relaxed);
    }
}

/// The second-chance algorithm, so that a request costs no lock.
#[derive(Default)]
pub struct EvictionQueue(VecDeque<(Connection, AbortHandle)>);

impl EvictionQueue {
    /// `open_count` is the number of open connections. Closed ones are removed in amortized constant time.
    pub fn insert(&mut self, connection: Connection, task: AbortHandle, open_count: usize) {
        if self.0.len() > 2 * open_count {
            self.0.retain(|(_, task)| !task.is_finished());
        }
        self.0.push_back((connection, task));
    }

    /// Closes one connection, unless all are pinned.
    pub fn evict_one(&mut self) {
        for _ in 0..2 * self.0.len() {
            let Some((connection, task)) = self.0.pop_front() else { return };
            if task.is_finished() {
                continue;
            }
            let state = &connection.0;
            if !state.is_pinned.load(Ordering::Relaxed) && !state.was_used.swap(false, Ordering::Relaxed) {
                return task.abort();
            }
            self.0.push_back((connection, task));
        }
    }
}

/// Limits the streams of `/events`, whose connections are pinned.
pub struct SubscriberLimiter {
    total: Arc<Semaphore>,
    by_sender: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl SubscriberLimiter {
    pub fn new(total_limit: usize) -> Self {
        Self { total: Arc::new(Semaphore::new(total_limit)), by_sender: Mutex::default() }
    }

    pub fn try_acquire(&self, sender_name: &str) -> Result<[OwnedSemaphorePermit; 2], Rejection> {
        let create_semaphore = || Arc::new(Semaphore::new(MAX_SUBSCRIBERS_PER_SENDER));
        let semaphore = self.by_sender.lock().entry(sender_name.to_owned()).or_insert_with(create_semaphore).clone();
        let sender_permit = semaphore.try_acquire_owned().map_err(|_| {
            Rejection::unavailable(format!("this sender already has {MAX_SUBSCRIBERS_PER_SENDER} streams of /events"))
        })?;
        let total_permit = self.total.clone().try_acquire_owned();
        Ok([sender_permit, total_permit.map_err(|_| Rejection::unavailable("too many streams of /events"))?])
    }
}
