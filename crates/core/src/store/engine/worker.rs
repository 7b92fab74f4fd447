//! The thread that owns the connection.

use std::fs;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use crate::model::ids::ProcessId;
use crate::state::inbox::InboxFile;
use crate::state::watcher::{self, ChangeSignals};
use crate::state::{StateDir, metadata};
use crate::store::engine::connection::Database;
use crate::store::engine::job::{Job, JobKind};
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult, StoreError, convert_io_error, is_corruption};
use crate::sys::clock::JumpDetector;
use crate::sys::os;

/// The maximum delay of a [`JobKind::DeferredWrite`].
const DEFERRED_WRITE_DELAY: Duration = Duration::from_millis(2);
const BEGIN_READ: &str = "BEGIN";
const BEGIN_WRITE: &str = "BEGIN IMMEDIATE";

/// Returns the job sender, and a flag that is set when the database must be reopened.
pub async fn spawn_worker(
    state: StateDir,
    process_id: ProcessId,
    signals: ChangeSignals,
) -> Result<(mpsc::Sender<Job>, watch::Receiver<bool>)> {
    let (job_sender, job_receiver) = mpsc::channel();
    let (is_invalidated, invalidation_receiver) = watch::channel(false);
    let (open_sender, open_result) = oneshot::channel();
    let thread = std::thread::Builder::new().name("store".into()).spawn(move || match Database::open(&state) {
        Ok(database) => {
            let _ = open_sender.send(Ok(()));
            Worker { database, state, process_id, signals, is_invalidated, has_write_error: false }.run(&job_receiver);
        }
        Err(error) => drop(open_sender.send(Err(error))),
    });
    thread.map_err(|error| StoreError(format!("failed to start the store's thread: {error}")))?;
    open_result.await.unwrap_or_else(|_| Err(StoreError("the store's thread exited".into())))?;
    Ok((job_sender, invalidation_receiver))
}

struct Worker {
    database: Database,
    state: StateDir,
    process_id: ProcessId,
    signals: ChangeSignals,
    is_invalidated: watch::Sender<bool>,
    has_write_error: bool,
}

impl Worker {
    fn run(mut self, jobs: &mpsc::Receiver<Job>) {
        let (mut writes, mut deadline) = (Vec::<Job>::new(), None::<Instant>);
        let (mut jump_detector, mut is_same_boot) = (JumpDetector::new(), false);
        // A read-only command takes no write lock.
        let mut is_clock_check_due = self.is_server();
        if self.is_server() {
            metadata::reset_write_error(&self.state, self.process_id);
        }
        loop {
            let first_job = match deadline {
                Some(deadline) => jobs.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok(),
                None => match jobs.recv() {
                    Ok(job) => Some(job),
                    Err(_) => return,
                },
            };
            is_clock_check_due |= jump_detector.take_jump() != 0;
            if is_clock_check_due
                && self.run_transaction(BEGIN_WRITE, |tx| tx.compensate_clock_jump(is_same_boot)).is_ok()
            {
                (is_clock_check_due, is_same_boot) = (false, true);
            }
            // Reads have their own transaction, so that they succeed on a full disk and never take the write lock.
            let mut reads = Vec::new();
            for job in first_job.into_iter().chain(jobs.try_iter()) {
                if job.kind == JobKind::Read { reads.push(job) } else { writes.push(job) }
            }
            let is_due = deadline.is_some_and(|deadline| deadline <= Instant::now());
            if is_due || writes.iter().any(|job| job.kind != JobKind::DeferredWrite) {
                self.run_writes(std::mem::take(&mut writes));
            }
            if !reads.is_empty() {
                let result = self.run_jobs(BEGIN_READ, &mut reads);
                reads.into_iter().for_each(|job| job.complete(result.clone()));
            }
            deadline = (!writes.is_empty()).then(|| deadline.unwrap_or_else(|| Instant::now() + DEFERRED_WRITE_DELAY));
        }
    }

    fn is_server(&self) -> bool {
        self.process_id != ProcessId::default()
    }

    /// Records a failure outside the database, where `status` can read it.
    fn run_writes(&mut self, mut jobs: Vec<Job>) {
        let change_count = self.database.connection.total_changes();
        let result = self.run_jobs(BEGIN_WRITE, &mut jobs);
        let error = result.as_ref().err().filter(|_| !*self.is_invalidated.borrow()).map(|error| &*error.0);
        // A transaction without changes succeeds on a full disk.
        let has_recovered = self.has_write_error && change_count != self.database.connection.total_changes();
        if self.is_server() && (error.is_some() || has_recovered) {
            error.inspect(|error| tracing::debug!("{error}"));
            metadata::set_write_error(&self.state, self.process_id, error);
            self.has_write_error = error.is_some();
        }
        jobs.into_iter().for_each(|job| job.complete(result.clone()));
    }

    /// Runs `jobs` in one transaction. A job that fails is rolled back and removed, and the others continue.
    fn run_jobs(&self, begin_statement: &str, jobs: &mut Vec<Job>) -> Result<()> {
        self.run_transaction(begin_statement, |tx| {
            // The failure of a single job is that of its transaction, so it needs no savepoint.
            if let [job] = &mut jobs[..] {
                return job.run(tx);
            }
            let mut index = 0;
            while let Some(job) = jobs.get_mut(index) {
                match tx.run_in_savepoint(|tx| job.run(tx))? {
                    Ok(()) => index += 1,
                    Err(error) if is_corruption(&error) => return Err(error),
                    Err(error) => jobs.remove(index).complete(Err(self.database.handle_error(&self.state, &error))),
                }
            }
            Ok(())
        })
    }

    /// Commits `operation` unless the database must be reopened, and rolls back if it fails.
    fn run_transaction(&self, begin_statement: &str, operation: impl FnOnce(&mut Tx) -> SqlResult<()>) -> Result<()> {
        let run_if_valid = || {
            if begin_statement == BEGIN_WRITE {
                self.database.recover_from_sync_failure()?;
            }
            let mut tx = Tx::begin(&self.database.connection, &self.state, self.process_id, begin_statement)?;
            // A commit to a deleted file would succeed, and be lost. A restored one lacks this process's registration.
            let is_valid = !self.database.is_moved() && !self.database.is_restored()?;
            if is_valid {
                operation(&mut tx)?;
                self.commit(tx)?;
            }
            Ok(is_valid)
        };
        let result: SqlResult<bool> = run_if_valid();
        if !self.database.connection.is_autocommit() {
            let _ = self.database.connection.execute_batch("ROLLBACK");
        }
        let error = match result {
            Ok(true) => return Ok(()),
            Ok(false) => None,
            Err(error) => Some(self.database.handle_error(&self.state, &error)),
        };
        if (error.is_none() || self.database.is_moved()) && !self.is_invalidated.send_replace(true) {
            // Idle processes must also reopen the database, and their registrations may be gone.
            watcher::notify_processes(&self.state);
        }
        Err(error.unwrap_or_else(|| {
            StoreError(format!(
                "{} was deleted or replaced, and is being reopened",
                self.state.database_file().display()
            ))
        }))
    }

    fn commit(&self, tx: Tx) -> SqlResult<()> {
        // A process registers before its first read, so an unregistered process needs no notification.
        let has_peers = "SELECT EXISTS (SELECT 1 FROM processes WHERE id != ? AND role != 'standby')";
        let should_notify_peers =
            (tx.should_notify || tx.has_new_events) && tx.query_value(has_peers, [self.process_id])?;
        if !tx.files_to_keep.is_empty() {
            // The directory entries of new files must be as durable as the events that reference them.
            os::sync_dir(&self.state.inbox()).map_err(convert_io_error)?;
        }
        tx.execute("COMMIT", [])?;

        tx.files_to_keep.into_iter().for_each(InboxFile::keep);
        if tx.should_notify {
            self.signals.notify_all();
        }
        if should_notify_peers {
            watcher::notify_processes(&self.state);
        }
        for name in tx.files_to_delete {
            let _ = fs::remove_file(self.state.inbox().join(name));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Store;

    #[tokio::test]
    async fn failing_job_is_rolled_back_without_failing_its_batch() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open_or_create(&StateDir::from_path(directory.path())).await.unwrap();
        // While this job blocks the worker, the following ones are enqueued as one batch.
        let (unblock, blocker) = mpsc::channel::<()>();
        let (start_sender, has_started) = oneshot::channel();
        let _blocking_job = store.submit_job(JobKind::Read, move |_| Ok((start_sender.send(()), blocker.recv())));
        has_started.await.unwrap();
        let jobs = [("first", "SELECT 1"), ("second", "SELECT missing"), ("third", "SELECT 3")].map(|(name, query)| {
            store.submit_job(JobKind::Write, move |tx| {
                tx.execute("INSERT INTO queues (name) VALUES (?)", [name])?;
                tx.query_value::<i64>(query, [])
            })
        });
        drop(unblock);
        let results = futures_util::future::join_all(jobs).await;
        assert_eq!(results.into_iter().map(Result::ok).collect::<Vec<_>>(), [Some(1), None, Some(3)]);
        let names = store.read(|tx| tx.query_column::<String>("SELECT name FROM queues ORDER BY id", [])).await;
        assert_eq!(names.unwrap(), ["first", "third"]);
    }
}
