//! Facts about the store that must not be in the database: they have to outlast its replacement, or to be written
//! when it cannot be. Each file is overwritten in place, which needs no free disk space.

use std::io::{self, Write};
use std::path::PathBuf;
use std::{fs, str};

use sluice_types::text::sanitize_line;

use crate::model::ids::{EventId, ProcessId};
use crate::state::{StateDir, lock};
use crate::sys::os;

const LAST_EVENT_ID_FILE: &str = "last-event-id";
const WRITE_ERROR_FILE: &str = "write-error";
const RECORD_BYTES: usize = 2048;
/// Approximately what a commit appends to the write-ahead log.
const PROBE_BYTES: usize = 64 * 1024;

/// A subdirectory, so that writes do not trigger the file watcher.
fn get_directory(state: &StateDir) -> PathBuf {
    state.path().join("metadata")
}

fn write_record(state: &StateDir, name: &str, text: &str) -> io::Result<()> {
    let directory = get_directory(state);
    let open = || os::private_file_options().create(true).open(directory.join(name));
    let mut record = text.as_bytes()[..text.floor_char_boundary(RECORD_BYTES)].to_vec();
    record.resize(RECORD_BYTES, b'\n');
    open().or_else(|_| os::create_private_dir(&directory).and_then(|()| open()))?.write_all(&record)
}

fn read_record(state: &StateDir, name: &str) -> Option<String> {
    Some(str::from_utf8(&fs::read(get_directory(state).join(name)).ok()?).ok()?.trim_end().to_owned())
}

/// Returns the highest ID that was allocated, even if the database was since restored from a backup or deleted.
pub(crate) fn read_last_event_id(state: &StateDir) -> EventId {
    EventId(read_record(state, LAST_EVENT_ID_FILE).and_then(|text| text.parse().ok()).unwrap_or_default())
}

/// Not synced, because the database has every committed ID after a power loss.
pub(crate) fn write_last_event_id(state: &StateDir, id: EventId) -> io::Result<()> {
    write_record(state, LAST_EVENT_ID_FILE, &id.to_string())
}

/// Allocates the space for [`set_write_error`], and clears any error from before `process` reopened the database.
pub(crate) fn reset_write_error(state: &StateDir, process: ProcessId) {
    if read_record(state, WRITE_ERROR_FILE).is_none_or(|text| text.starts_with(&format!("{process} "))) {
        set_write_error(state, process, None);
    }
}

/// Records that `process` cannot write to the database, or with `None` that it can again.
pub(crate) fn set_write_error(state: &StateDir, process: ProcessId, error: Option<&str>) {
    let text = error.map(|error| format!("{process} {}", sanitize_line(error, RECORD_BYTES))).unwrap_or_default();
    let _ = write_record(state, WRITE_ERROR_FILE, &text);
}

/// Returns why events cannot be stored: the last write error of a running process, or that of a trial write.
pub(crate) fn find_write_error(state: &StateDir) -> Option<String> {
    let recorded_error = read_record(state, WRITE_ERROR_FILE).and_then(|text| {
        let (process, error) = text.split_once(' ')?;
        lock::is_process_alive(state, ProcessId(process.parse().ok()?)).then(|| error.to_owned())
    });
    let directory = state.store_dir();
    recorded_error.or_else(|| {
        let probe = tempfile::tempfile_in(&directory).and_then(|mut file| file.write_all(&[0; PROBE_BYTES]));
        let error = probe.err().filter(|error| error.kind() != io::ErrorKind::NotFound)?;
        Some(format!(
            "failed to write to {}: {error}. New events are refused until it is writable",
            directory.display()
        ))
    })
}
