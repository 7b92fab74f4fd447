//! The session ID of a host that runs only command hooks, such as CodeBuddy Code.
//!
//! Its `SessionStart` hook writes the ID to a file. The hook and the server are children of the host, so the host's
//! process ID names that file.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use crate::state::{StateDir, write_atomically};
use crate::sys::os;

/// How long before the server's start the hook may run. An older file is from an earlier host with the same process ID.
const MAX_STARTUP_DELAY: Duration = Duration::from_mins(1);
const MAX_FILE_AGE: Duration = Duration::from_hours(30 * 24);

/// Set by the first [`SessionFile::new`], so that a reload of the settings does not change it.
static SERVER_START: LazyLock<SystemTime> = LazyLock::new(SystemTime::now);

pub struct SessionFile {
    directory: PathBuf,
    min_modification_time: SystemTime,
}

impl SessionFile {
    pub fn new(state: &StateDir) -> Self {
        let directory = state.run_dir().join("agent-sessions");
        Self { directory, min_modification_time: *SERVER_START - MAX_STARTUP_DELAY }
    }

    /// Returns `None` unless this process's parent has run the hook.
    pub fn read_session_id(&self) -> Option<String> {
        let path = self.directory.exists().then(|| self.get_path())??;
        (get_modification_time(&path)? >= self.min_modification_time).then(|| fs::read_to_string(&path).ok())?
    }

    /// Also deletes the files that are older than `MAX_FILE_AGE`.
    pub(crate) fn write_session_id(&self, session_id: &str) -> Result<()> {
        let path = self.get_path().context("failed to find the parent process")?;
        os::create_private_dir(&self.directory)
            .with_context(|| format!("failed to create {}", self.directory.display()))?;
        for path in fs::read_dir(&self.directory)?.flatten().map(|entry| entry.path()) {
            if get_modification_time(&path).and_then(|time| time.elapsed().ok()).is_some_and(|age| age > MAX_FILE_AGE) {
                let _ = fs::remove_file(path);
            }
        }
        write_atomically(&path, session_id)
    }

    fn get_path(&self) -> Option<PathBuf> {
        Some(self.directory.join(os::get_process_info(std::process::id())?.parent?.to_string()))
    }
}

fn get_modification_time(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}
