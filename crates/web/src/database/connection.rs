//! The SQLite file that takes the role of the platform's servers. Every process of the channel writes to it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use notify::{Config, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;
use rusqlite::{Connection, Transaction, TransactionBehavior};
use sluice_core::state::StateDir;
use sluice_core::sys::{os, random};
use tokio::sync::watch;

/// Entry `n` migrates format `n` to `n + 1`. A released entry never changes.
const MIGRATIONS: [&str; 1] = [include_str!("schema.sql")];

/// Opens the file on first use.
#[derive(Clone)]
pub struct Database {
    pub(super) state: StateDir,
    directory: Arc<PathBuf>,
    connection: Arc<Mutex<Option<Connection>>>,
}

impl Database {
    pub fn new(state: &StateDir) -> Self {
        Self { state: state.clone(), directory: Arc::new(state.path().join("history")), connection: Arc::default() }
    }

    pub fn exists(&self) -> bool {
        self.directory.exists()
    }

    pub(super) async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Transaction) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_transaction(TransactionBehavior::Deferred, query).await
    }

    /// Returns once the change is on disk, and wakes the subscribers.
    pub(super) async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Transaction) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let result = self.run_transaction(TransactionBehavior::Immediate, change).await?;
        // If this fails, subscribers see the change at their next keep-alive.
        let _ = std::fs::write(self.get_signal_directory().join("changed"), random::generate_bytes::<4>());
        Ok(result)
    }

    /// Signals each write by any process, until the watcher is dropped.
    pub fn watch_changes(&self) -> Result<(watch::Receiver<()>, RecommendedWatcher)> {
        let (sender, receiver) = watch::channel(());
        let config = Config::default().with_event_kinds(EventKindMask::CORE);
        let directory = self.get_signal_directory();
        os::create_private_dir(&directory)?;
        let watcher = RecommendedWatcher::new(move |_| sender.send_replace(()), config)
            .and_then(|mut watcher| watcher.watch(&directory, RecursiveMode::NonRecursive).map(|_| watcher));
        Ok((receiver, watcher.with_context(|| format!("failed to watch {}", directory.display()))?))
    }

    fn get_signal_directory(&self) -> PathBuf {
        self.directory.join("signal")
    }

    async fn run_transaction<T: Send + 'static>(
        &self,
        behavior: TransactionBehavior,
        operation: impl FnOnce(&Transaction) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = self.clone();
        let run = move || {
            let mut slot = database.connection.lock();
            let connection = match &mut *slot {
                Some(connection) => connection,
                empty => empty.insert(database.open_connection()?),
            };
            let transaction = connection.transaction_with_behavior(behavior)?;
            let result = operation(&transaction)?;
            transaction.commit()?;
            anyhow::Ok(result)
        };
        let result = tokio::task::spawn_blocking(run).await?;
        result.with_context(|| format!("failed to use the chat history in {}", self.directory.display()))
    }

    fn open_connection(&self) -> Result<Connection> {
        os::create_private_dir(&self.directory)?;
        // Serializes the creation of the file, and its switch to WAL mode, among processes.
        let lock = os::private_file_options().create(true).open(self.directory.join("open.lock"))?;
        lock.lock()?;
        let path = self.directory.join("chat.db");
        if !path.exists() {
            os::private_file_options().create_new(true).open(&path)?;
        }
        let mut connection = Connection::open(path)?;
        connection.busy_timeout(Duration::from_secs(5))?;
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON;
             PRAGMA cache_size = -512",
        )?;
        let format: usize = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(format <= MIGRATIONS.len(), "format {format} is from a newer version of Sluice");
        if format < MIGRATIONS.len() {
            let transaction = connection.transaction()?;
            MIGRATIONS[format..].iter().try_for_each(|migration| transaction.execute_batch(migration))?;
            transaction.pragma_update(None, "user_version", MIGRATIONS.len())?;
            transaction.commit()?;
        }
        Ok(connection)
    }
}
