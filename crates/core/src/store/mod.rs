//! The SQLite database that all processes of a channel share. No other module contains SQL.
//!
//! [`Store`] and [`QueueStore`] return one handle for each group of tables, as in `store.prompts().get_answer(id)`.
//! One thread owns the connection, and concurrent writes share a transaction.

pub mod access_log;
pub mod audit;
pub mod chats;
mod engine;
pub mod error;
pub mod events;
pub mod grants;
pub mod key_value;
pub mod log;
pub mod notifications;
pub mod outbox;
pub mod processes;
pub mod progress_messages;
pub mod prompts;
pub mod published_events;
pub mod queue;
pub mod received_messages;
pub mod records;
pub mod relay;
pub mod senders;
pub mod sent_messages;
pub mod session_commands;
mod sql;
mod sql_types;
pub mod turn_events;
pub mod typing_indicators;
pub mod verdicts;

use std::ops::Deref;
use std::sync::mpsc;

use tokio::sync::{oneshot, watch};

use crate::model::ids::{ProcessId, QueueId};
use crate::state::StateDir;
use crate::state::watcher::ChangeSignals;
use crate::store::engine::job::{Job, JobKind};
use crate::store::engine::transaction::Tx;
use crate::store::engine::worker;
use crate::store::error::{Result, SqlResult, StoreError};

/// Defines a `Copy` handle type, and the method of [`Store`] or [`QueueStore`] that returns it.
macro_rules! define_handle {
    (Store::$method:ident -> $handle:ident) => {
        #[derive(Clone, Copy)]
        pub struct $handle<'a> {
            store: &'a $crate::store::Store,
        }

        impl $crate::store::Store {
            pub fn $method(&self) -> $handle<'_> {
                $handle { store: self }
            }
        }
    };
    (QueueStore::$method:ident -> $handle:ident) => {
        #[derive(Clone, Copy)]
        pub struct $handle<'a> {
            store: &'a $crate::store::Store,
            queue: $crate::model::ids::QueueId,
        }

        impl $crate::store::QueueStore {
            pub fn $method(&self) -> $handle<'_> {
                $handle { store: &self.store, queue: self.queue_id }
            }
        }
    };
}
use define_handle;

#[derive(Clone)]
pub struct Store {
    jobs: mpsc::Sender<Job>,
    signals: ChangeSignals,
    is_invalidated: watch::Receiver<bool>,
}

/// The store, scoped to one queue.
#[derive(Clone)]
pub struct QueueStore {
    store: Store,
    queue_id: QueueId,
}

impl QueueStore {
    pub fn new(store: Store, queue_id: QueueId) -> Self {
        Self { store, queue_id }
    }

    pub fn queue_id(&self) -> QueueId {
        self.queue_id
    }
}

impl Deref for QueueStore {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

/// A subscription to changes of the store.
pub struct Changes(watch::Receiver<()>);

impl Changes {
    pub fn has_changed(&self) -> bool {
        self.0.has_changed().unwrap_or(true)
    }

    /// Resolves when the store may have changed since the subscription was created or this method last resolved.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl Store {
    /// Opens or creates the database for `process_id`. This process's own writes notify `signals`.
    pub(crate) async fn open(state: &StateDir, process_id: ProcessId, signals: ChangeSignals) -> Result<Self> {
        let (jobs, is_invalidated) = worker::spawn_worker(state.clone(), process_id, signals.clone()).await?;
        Ok(Self { jobs, signals, is_invalidated })
    }

    /// Opens the database for a CLI command. Returns `None` if it does not exist.
    pub async fn open_existing(state: &StateDir) -> Result<Option<Self>> {
        if !state.database_file().exists() && !state.recovery_dir().exists() {
            return Ok(None);
        }
        Self::open_or_create(state).await.map(Some)
    }

    /// Opens the database for a CLI command that must write to it.
    pub async fn open_or_create(state: &StateDir) -> Result<Self> {
        Self::open(state, ProcessId::default(), ChangeSignals::default()).await
    }

    /// Subscribes to all changes except this process's event inserts, which are by far the most frequent. Subscribe
    /// before reading, so that no change is missed between the read and the wait.
    pub fn subscribe_to_changes(&self) -> Changes {
        Changes(self.signals.changes.subscribe())
    }

    /// Like [`Self::subscribe_to_changes`], but includes event inserts.
    pub(crate) fn subscribe_to_arrivals(&self) -> Changes {
        Changes(self.signals.arrivals.subscribe())
    }

    /// Resolves when the database file is deleted, replaced, restored or corrupt, and must be reopened.
    pub(crate) async fn wait_until_invalidated(&self) {
        let _ = self.is_invalidated.clone().wait_for(|&is_invalidated| is_invalidated).await;
    }

    async fn read<T: Send + 'static>(&self, query: impl FnOnce(&mut Tx) -> SqlResult<T> + Send + 'static) -> Result<T> {
        self.submit_job(JobKind::Read, query).await
    }

    /// Resolves once the change is synced to disk. Dropping the future does not cancel the change.
    async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Tx) -> SqlResult<T> + Send + 'static,
    ) -> Result<T> {
        self.submit_job(JobKind::Write, change).await
    }

    /// Enqueues `operation` immediately. A `Write` runs before any read that is enqueued later.
    fn submit_job<T: Send + 'static, F: FnOnce(&mut Tx) -> SqlResult<T> + Send + 'static>(
        &self,
        kind: JobKind,
        operation: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (sender, result) = oneshot::channel();
        let _ = self.jobs.send(Job::new(kind, operation, sender));
        async { result.await.unwrap_or_else(|_| Err(StoreError("the store is being reopened".into()))) }
    }
}
