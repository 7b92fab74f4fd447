//! The state directory: its location and layout, and reading and writing its files.

pub mod access_file;
pub mod env;
pub mod inbox;
pub mod keys;
pub mod limits;
pub mod lock;
pub(crate) mod metadata;
pub mod watcher;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::model::time::Timestamp;
use crate::sys::{os, random};

pub(crate) const DATABASE_FILE_NAME: &str = "sluice.db";
/// The file in a quarantined store that states how many events were recovered from it.
pub(crate) const RECOVERY_REPORT_NAME: &str = "recovery.txt";
const QUARANTINE_PREFIX: &str = "store.damaged-";

/// One platform's state directory. It need not exist yet.
#[derive(Clone, Debug)]
pub struct StateDir(Arc<Path>);

impl StateDir {
    /// `$<PLATFORM>_STATE_DIR`, else under `$CLAUDE_CONFIG_DIR`, else under `~/.claude`.
    pub fn locate(platform: &str) -> Result<Self> {
        let variable = format!("{}_STATE_DIR", platform.to_ascii_uppercase());
        let path = match get_path_variable(&variable) {
            Some(path) => path,
            None => get_claude_config_dir()
                .with_context(|| format!("home directory not found: set {variable}"))?
                .join("channels")
                .join(platform),
        };
        Ok(Self::from_path(&std::path::absolute(path)?))
    }

    pub(crate) fn from_path(path: &Path) -> Self {
        Self(path.into())
    }

    /// Whether a channel has run in `path`.
    pub(crate) fn is_state_directory(path: &Path) -> bool {
        Self::from_path(path).database_file().exists()
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn env_file(&self) -> PathBuf {
        self.0.join(".env")
    }

    pub fn access_file(&self) -> PathBuf {
        self.0.join("access.json")
    }

    pub fn inbox(&self) -> PathBuf {
        self.0.join("inbox")
    }

    /// A subdirectory, so that database writes do not trigger the settings watcher.
    pub(crate) fn store_dir(&self) -> PathBuf {
        self.0.join("store")
    }

    pub(crate) fn database_file(&self) -> PathBuf {
        self.store_dir().join(DATABASE_FILE_NAME)
    }

    /// Contains a corrupt store until its readable rows have been copied.
    pub(crate) fn recovery_dir(&self) -> PathBuf {
        self.0.join("store.recovering")
    }

    /// Returns a unique path for a corrupt store directory.
    pub(crate) fn generate_quarantine_path(&self) -> PathBuf {
        let date = &Timestamp::now().to_string()[..10];
        self.0.join(format!("{QUARANTINE_PREFIX}{date}-{}", random::generate_hex::<3>()))
    }

    /// Returns the corrupt store directories, which remain until the user deletes them.
    pub(crate) fn list_quarantined_stores(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path()).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(QUARANTINE_PREFIX))
            .map(|entry| entry.path())
            .collect()
    }

    /// Contains lock and notification files, which are meaningful only while processes run.
    pub(crate) fn run_dir(&self) -> PathBuf {
        self.0.join("run")
    }

    pub(crate) fn create(&self) -> Result<()> {
        for path in [self.0.to_path_buf(), self.run_dir(), self.inbox()] {
            os::create_private_dir(&path).with_context(|| format!("failed to create {}", path.display()))?;
        }
        os::make_private(&self.env_file());
        os::make_private(&self.access_file());
        Ok(())
    }

    /// Excludes other writers of `.env` and `access.json` until the result is dropped.
    pub(crate) fn lock_for_edit(&self) -> Result<File> {
        self.create()?;
        let path = self.run_dir().join("edit.lock");
        lock::acquire_lock(&path).with_context(|| format!("failed to lock {}", path.display()))
    }
}

/// Returns the directory of Claude Code's settings.
pub fn get_claude_config_dir() -> Option<PathBuf> {
    get_path_variable("CLAUDE_CONFIG_DIR").or_else(|| Some(std::env::home_dir()?.join(".claude")))
}

/// Returns the canonical path of the session's project.
pub fn get_project_dir() -> PathBuf {
    let path = get_path_variable("CLAUDE_PROJECT_DIR").or_else(|| std::env::current_dir().ok()).unwrap_or_default();
    fs::canonicalize(&path).unwrap_or(path)
}

/// Reads a path from the environment and expands `~`, which no shell expands in an MCP configuration.
pub(crate) fn get_path_variable(name: &str) -> Option<PathBuf> {
    Some(expand_home(PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?)))
}

pub(crate) fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

/// Decodes a file as UTF-8, or by its byte-order mark. Returns `None` if `path` does not exist.
pub fn read_text(path: &Path) -> Result<Option<String>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("failed to read {}", path.display())),
    }
}

/// Atomically replaces `path` with a file that only this user can read. A symbolic link is followed, not replaced.
pub fn write_atomically(path: &Path, text: &str) -> Result<()> {
    write_atomically_if(path, text, || Ok(()))
}

/// Like [`write_atomically`], unless `precondition` fails immediately before the rename.
fn write_atomically_if(path: &Path, text: &str, precondition: impl FnOnce() -> io::Result<()>) -> Result<()> {
    let write = || {
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let directory = path.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        precondition()?;
        file.persist(&path)?;
        os::sync_dir(directory)
    };
    write().with_context(|| format!("failed to write {}", path.display()))
}
