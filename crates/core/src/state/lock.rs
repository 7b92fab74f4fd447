//! File locks, which the operating system releases when their process exits: one for each queue's receiver, and one
//! for each process to indicate liveness.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::model::ids::{ProcessId, QueueId};
use crate::state::StateDir;
use crate::sys::{os, random};

/// Blocks until the exclusive lock on `path` is acquired.
pub(crate) fn acquire_lock(path: &Path) -> io::Result<File> {
    let file = os::private_file_options().create(true).open(path)?;
    file.lock()?;
    Ok(file)
}

/// Also writes the PID, which is only needed to resume this process, so a full disk is no error.
fn acquire_liveness_file(path: &Path) -> io::Result<File> {
    acquire_lock(path).inspect(|mut file| drop(file.write_all(std::process::id().to_string().as_bytes())))
}

/// Indicates to other processes that this one is running.
pub(crate) struct LivenessLock {
    pub id: ProcessId,
    path: PathBuf,
    file: File,
}

impl LivenessLock {
    /// Acquires the lock for a new process ID.
    pub fn acquire(state: &StateDir) -> io::Result<Self> {
        let id = ProcessId((i64::from_le_bytes(random::generate_bytes()) >> 17).abs() + 1);
        let path = get_liveness_path(state, id);
        Ok(Self { id, file: acquire_liveness_file(&path)?, path })
    }

    /// Whether the locked file was deleted or replaced, so that other processes cannot see the lock.
    pub fn is_lost(&self) -> bool {
        match (fs::metadata(&self.path), self.file.metadata()) {
            (Ok(current), Ok(locked)) => os::get_file_id(&current) != os::get_file_id(&locked),
            (Err(error), _) => error.kind() == io::ErrorKind::NotFound,
            (Ok(_), Err(_)) => false,
        }
    }

    /// Acquires the lock again after it was lost. Returns the previous file, which is still locked.
    pub fn reacquire(&mut self) -> io::Result<File> {
        Ok(std::mem::replace(&mut self.file, acquire_liveness_file(&self.path)?))
    }
}

fn get_liveness_path(state: &StateDir, id: ProcessId) -> PathBuf {
    state.run_dir().join(format!("process-{id}.lock"))
}

/// Returns true if liveness cannot be determined, so that a process's events are not delivered twice.
pub(crate) fn is_process_alive(state: &StateDir, id: ProcessId) -> bool {
    match File::open(get_liveness_path(state, id)) {
        Ok(file) => matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock | TryLockError::Error(_))),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    }
}

/// Sends SIGCONT to the process `id` if it is stopped, as by SIGSTOP, because it may hold a lock.
pub(crate) fn resume_if_stopped(state: &StateDir, id: ProcessId) {
    let get_program_name = |pid| Some(os::get_process_info(pid)?.program?.file_name()?.to_owned());
    if let Some(pid) = fs::read_to_string(get_liveness_path(state, id)).ok().and_then(|text| text.parse().ok())
        && os::is_process_suspended(pid)
        && is_process_alive(state, id)
        // The PID of a process in another PID namespace can belong to an unrelated process in this one.
        && get_program_name(pid).is_some_and(|name| Some(name) == get_program_name(std::process::id()))
    {
        tracing::info!("Resuming the stopped process {pid}, which shares this channel's store");
        os::resume_process(pid);
    }
}

/// Calls [`resume_if_stopped`] for every process. It does not use the store, whose lock a stopped process may hold.
pub(crate) fn resume_stopped_processes(state: &StateDir) {
    let parse_id = |name: &str| name.strip_prefix("process-")?.strip_suffix(".lock")?.parse().ok().map(ProcessId);
    let entries = fs::read_dir(state.run_dir()).into_iter().flatten().flatten();
    entries.filter_map(|entry| parse_id(entry.file_name().to_str()?)).for_each(|id| resume_if_stopped(state, id));
}

pub(crate) fn remove_lock_file(state: &StateDir, id: ProcessId) {
    let _ = fs::remove_file(get_liveness_path(state, id));
}

/// Waits for other processes' locks.
///
/// The wait can take days and cannot be canceled, so each file gets a thread of its own. If the future is dropped, the
/// next wait for that file reuses the thread. If there is none by then, the lock is released as soon as it is acquired.
#[derive(Default)]
pub(crate) struct LockWaiter {
    /// Has an entry for each running thread.
    waiters: Arc<Mutex<HashMap<PathBuf, oneshot::Sender<io::Result<File>>>>>,
}

impl LockWaiter {
    /// Waits until no other process is the receiver of `queue`. Never preempts a running receiver.
    pub async fn acquire_receiver_lock(&self, state: &StateDir, queue: QueueId) -> io::Result<File> {
        self.wait_for_lock(state.run_dir().join(format!("receiver-{queue}.lock")), acquire_lock).await
    }

    /// Resolves when the process has exited.
    pub async fn wait_for_exit(&self, state: &StateDir, id: ProcessId) {
        let acquire_shared_lock = |path: &Path| File::open(path).and_then(|file| file.lock_shared().map(|()| file));
        let _ = self.wait_for_lock(get_liveness_path(state, id), acquire_shared_lock).await;
    }

    async fn wait_for_lock(&self, path: PathBuf, acquire: fn(&Path) -> io::Result<File>) -> io::Result<File> {
        let (sender, receiver) = oneshot::channel();
        let needs_thread = self.waiters.lock().insert(path.clone(), sender).is_none();
        if needs_thread {
            let (waiters, thread_path) = (self.waiters.clone(), path.clone());
            let thread = std::thread::Builder::new().name("lock".into()).spawn(move || {
                let result = acquire(&thread_path);
                if let Some(sender) = waiters.lock().remove(&thread_path) {
                    let _ = sender.send(result);
                }
            });
            thread.inspect_err(|_| drop(self.waiters.lock().remove(&path)))?;
        }
        receiver.await.map_err(io::Error::other)?
    }
}
