//! Change notification. File system events inform a process that the settings or the store have changed.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use notify::{Config, Event, EventKindMask, PollWatcher, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::watch;

use crate::state::StateDir;
use crate::sys::{os, random};

const WAKE_FILE: &str = "wake";

/// Notifies the tasks of this process.
#[derive(Clone, Default)]
pub(crate) struct ChangeSignals {
    /// Signals all changes, including this process's event inserts.
    pub arrivals: watch::Sender<()>,
    /// Signals all other changes.
    pub changes: watch::Sender<()>,
}

impl ChangeSignals {
    pub fn notify_all(&self) {
        self.arrivals.send_replace(());
        self.changes.send_replace(());
    }
}

/// Notifies other processes that the store has changed.
pub(crate) fn notify_processes(state: &StateDir) {
    // Overwritten in place, so that notification needs no free disk space.
    let file = os::private_file_options().create(true).open(state.run_dir().join(WAKE_FILE));
    if let Err(error) = file.and_then(|mut file| file.write_all(&random::generate_bytes::<4>())) {
        tracing::warn!("failed to notify other processes through {}: {error}", state.run_dir().display());
    }
}

/// Until the result is dropped, signals `files` when the settings may have changed, and `signals` on any change.
pub(crate) fn watch_state_directory(
    state: &StateDir,
    files: watch::Sender<()>,
    signals: ChangeSignals,
) -> Result<Box<dyn Watcher + Send>> {
    let run_dir_name = state.run_dir().file_name().map(ToOwned::to_owned);
    let handler = move |event: notify::Result<Event>| {
        let is_in_run_dir =
            |path: &std::path::PathBuf| path.parent().and_then(|parent| parent.file_name()) == run_dir_name.as_deref();
        if !event.is_ok_and(|event| event.paths.first().is_some_and(is_in_run_dir)) {
            files.send_replace(());
        }
        signals.notify_all();
    };
    let config = Config::default().with_event_kinds(EventKindMask::CORE);
    match RecommendedWatcher::new(handler.clone(), config.clone()).and_then(|watcher| add_watches(watcher, state)) {
        Ok(watcher) => Ok(watcher),
        // Linux allows 128 inotify instances for each user by default, and editors can exhaust them.
        Err(error) => {
            tracing::warn!("failed to watch {} ({error}); polling every 500 ms instead", state.path().display());
            let config = config.with_poll_interval(Duration::from_millis(500)).with_compare_contents(true);
            PollWatcher::new(handler, config)
                .and_then(|watcher| add_watches(watcher, state))
                .with_context(|| format!("failed to watch {}", state.path().display()))
        }
    }
}

fn add_watches(
    mut watcher: impl Watcher + Send + 'static,
    state: &StateDir,
) -> notify::Result<Box<dyn Watcher + Send>> {
    watcher.watch(state.path(), RecursiveMode::NonRecursive)?;
    watcher.watch(&state.run_dir(), RecursiveMode::NonRecursive)?;
    Ok(Box::new(watcher))
}
