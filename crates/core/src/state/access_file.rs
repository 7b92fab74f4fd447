//! `access.json`: reloaded when it changes, edited under a lock, and never overwritten while it is invalid.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io, thread};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sluice_types::json::format_redacted_error;

use crate::model::health::{Health, HealthComponent};
use crate::state::keys::{KeySchema, MisspelledKey, validate_keys};
use crate::state::{StateDir, read_text, write_atomically_if};
use crate::sys::os;

/// How long a save by an editor or by `git checkout` may leave the file missing or empty.
const SAVE_TIMEOUT: Duration = Duration::from_secs(3);
const SAVE_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_STATS_PER_MILLISECOND: u32 = 16;

/// The file, deserialized as `T`. A missing file is equivalent to `T::default()`.
pub struct JsonFile<T> {
    state: StateDir,
    path: PathBuf,
    cache: Mutex<Option<(FileStamp, LoadResult<T>)>>,
    /// When [`Self::load_cached`] stops returning the previous content. `None` unless a save is in progress.
    save_deadline: Mutex<Option<Instant>>,
    /// The start of the latest one-millisecond window, and the number of loads in it.
    load_window: Mutex<(Instant, u32)>,
}

/// The result of loading the file. While the file is invalid, its last valid content applies. After a misspelled key
/// no content applies, because the last valid content lacks the restriction that the key was meant to add.
pub struct LoadResult<T> {
    pub last_valid: Option<Arc<T>>,
    pub error: Option<Arc<str>>,
}

impl<T> Clone for LoadResult<T> {
    fn clone(&self) -> Self {
        Self { last_valid: self.last_valid.clone(), error: self.error.clone() }
    }
}

impl<T> LoadResult<T> {
    /// Reports any error to `health`, and returns the content that applies.
    pub fn into_last_valid(self, health: &Health) -> Result<Arc<T>> {
        match &self.error {
            Some(error) => health.report(HealthComponent::Access, error),
            None => health.clear(HealthComponent::Access),
        }
        self.last_valid.ok_or_else(|| anyhow!("{}", self.error.unwrap_or_default()))
    }
}

/// The file's ID, length and modification time. `None` if it does not exist.
type FileStamp = Option<(u64, u64, Option<SystemTime>)>;

impl<T: Default + Serialize + DeserializeOwned + KeySchema> JsonFile<T> {
    pub fn new(state: &StateDir) -> Self {
        Self {
            state: state.clone(),
            path: state.access_file(),
            save_deadline: Mutex::default(),
            cache: Mutex::default(),
            load_window: Mutex::new((Instant::now(), 0)),
        }
    }

    /// Costs one `stat` while the file is unchanged, so a change applies to the next message. Above
    /// [`MAX_STATS_PER_MILLISECOND`] calls per millisecond, it applies from the next millisecond.
    ///
    /// During a save it returns the previous content, which would still authorize senders after a deletion. Code that
    /// authorizes must therefore use [`Self::load_after_save`], or first call [`wait_for_save`].
    pub fn load_cached(&self) -> LoadResult<T> {
        let mut cache = self.cache.lock();
        if let Some((_, result)) = cache.as_ref().filter(|_| self.is_throttled()) {
            return result.clone();
        }
        // An error is never cached: it may be caused by the file's permissions, which the stamp does not cover.
        if let Some((stamp, result)) = &*cache
            && result.error.is_none()
            && *stamp == self.get_stamp()
        {
            *self.save_deadline.lock() = None;
            return result.clone();
        }
        if let Some((_, result)) = cache.as_ref().filter(|_| self.is_waiting_for_save()) {
            return result.clone();
        }
        let (stamp, result) = match self.read_with_stamp() {
            Ok((stamp, content)) => (stamp, LoadResult { last_valid: Some(Arc::new(content)), error: None }),
            Err(error) => {
                let last_valid =
                    cache.take().and_then(|(_, result)| result.last_valid).filter(|_| !error.is::<MisspelledKey>());
                (None, LoadResult { last_valid, error: Some(format!("{error:#}").into()) })
            }
        };
        cache.insert((stamp, result)).1.clone()
    }

    /// Like [`Self::load_cached`], but waits for a save that is in progress.
    pub async fn load_after_save(&self) -> LoadResult<T> {
        let result = self.load_cached();
        if self.save_deadline.lock().is_none() {
            return result;
        }
        wait_for_save(&self.state).await;
        *self.load_window.lock() = (Instant::now(), 0);
        self.load_cached()
    }

    fn is_waiting_for_save(&self) -> bool {
        let (mut deadline, now) = (self.save_deadline.lock(), Instant::now());
        // Later than the timeout of `wait_for_save`, which normally ends the save first.
        *deadline = is_saving(&self.state).then(|| deadline.unwrap_or(now + 2 * SAVE_TIMEOUT));
        deadline.take_if(|deadline| *deadline <= now);
        deadline.is_some()
    }

    fn is_throttled(&self) -> bool {
        let (mut window, now) = (self.load_window.lock(), Instant::now());
        *window = match (now - window.0).as_millis() {
            0 => (window.0, window.1 + 1),
            1 if window.1 > 2 * MAX_STATS_PER_MILLISECOND => (now, MAX_STATS_PER_MILLISECOND),
            _ => (now, 0),
        };
        window.1 > MAX_STATS_PER_MILLISECOND
    }

    fn get_stamp(&self) -> FileStamp {
        self.path.metadata().ok().map(|file| (os::get_file_id(&file), file.len(), file.modified().ok()))
    }

    pub fn read(&self) -> Result<T> {
        self.read_with_stamp().map(|(_, content)| content)
    }

    fn read_with_stamp(&self) -> Result<(FileStamp, T)> {
        let (stamp, text) = self.read_after_save()?;
        record_existence(&self.state, text.is_some());
        let Some(text) = text else { return Ok((stamp, T::default())) };
        let describe_error = |error: serde_json::Error| {
            anyhow!(
                "failed to parse {}: {}. The file was not modified",
                self.path.display(),
                format_redacted_error(&error)
            )
        };
        validate_keys::<T>(&serde_json::from_str(&text).map_err(describe_error)?)
            .with_context(|| format!("{} is invalid", self.path.display()))?;
        // Parsed from the text again, so that an error has a line and a column.
        Ok((stamp, serde_json::from_str(&text).map_err(describe_error)?))
    }

    /// Blocks for up to [`SAVE_TIMEOUT`] while a save is in progress.
    fn read_after_save(&self) -> Result<(FileStamp, Option<String>)> {
        let deadline = Instant::now() + SAVE_TIMEOUT;
        loop {
            let (stamp, text) = (self.get_stamp(), read_text(&self.path)?);
            let is_complete = !is_saving(&self.state) && stamp.is_some() == text.is_some() && stamp == self.get_stamp();
            if is_complete || Instant::now() >= deadline {
                return Ok((stamp, text));
            }
            thread::sleep(SAVE_POLL_INTERVAL);
        }
    }

    /// Reads, modifies and writes the file under an exclusive lock.
    pub fn edit<R>(&self, change: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let _guard = self.state.lock_for_edit()?;
        let (stamp, mut content) = self.read_with_stamp()?;
        let before = serde_json::to_string_pretty(&content)?;
        let result = change(&mut content)?;
        let after = serde_json::to_string_pretty(&content)?;
        if after != before {
            // Editors don't take the lock.
            write_atomically_if(&self.path, &(after + "\n"), || {
                let is_unchanged = self.get_stamp() == stamp;
                is_unchanged
                    .then_some(())
                    .ok_or_else(|| io::Error::other("another program modified the file concurrently; try again"))
            })?;
            record_existence(&self.state, true);
        }
        Ok(result)
    }
}

/// Waits for up to [`SAVE_TIMEOUT`] while a save is in progress. A file that is still missing then counts as deleted.
pub async fn wait_for_save(state: &StateDir) {
    if !is_saving(state) {
        return;
    }
    tracing::debug!("{} is missing or incomplete; waiting for a save to complete", state.access_file().display());
    let deadline = Instant::now() + SAVE_TIMEOUT;
    while is_saving(state) {
        if Instant::now() >= deadline {
            return record_existence(state, state.access_file().exists());
        }
        tokio::time::sleep(SAVE_POLL_INTERVAL).await;
    }
}

/// Whether the file is missing though it existed at the last read, or has just been emptied.
pub(crate) fn is_saving(state: &StateDir) -> bool {
    match state.access_file().metadata() {
        Ok(file) => {
            file.len() == 0
                && file.modified().is_ok_and(|modified| modified.elapsed().is_ok_and(|age| age < SAVE_TIMEOUT))
        }
        Err(_) => get_marker_path(state).exists(),
    }
}

/// The marker exists if the file did at any process's last read, so that every process recognizes a save.
fn get_marker_path(state: &StateDir) -> PathBuf {
    state.run_dir().join("access.exists")
}

fn record_existence(state: &StateDir, exists: bool) {
    let marker_path = get_marker_path(state);
    // An error usually means that the marker is already in the requested state.
    let _ = if exists {
        os::private_file_options().create_new(true).open(marker_path).map(drop)
    } else {
        fs::remove_file(marker_path)
    };
}
