//! Opens the database file, and detects that it was deleted, restored or corrupted.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, ffi};

use crate::state::{StateDir, lock};
use crate::store::engine::{migration, recovery};
use crate::store::error::{Result, SqlResult, StoreError, is_corruption};
use crate::sys::os;

pub struct Database {
    pub connection: Connection,
    path: PathBuf,
    file_id: u64,
    schema_version: i64,
    has_sync_failure: Cell<bool>,
}

impl Database {
    pub fn open(state: &StateDir) -> Result<Self> {
        let open_or_recover = || -> anyhow::Result<Self> {
            let _guard = lock_database(state)?;
            let result = Self::connect(state);
            match result.as_ref().err().and_then(|error| error.downcast_ref::<rusqlite::Error>()) {
                Some(error) if is_corruption(error) => {
                    recovery::schedule_recovery(state, error)?;
                    Self::connect(state)
                }
                _ => result,
            }
        };
        open_or_recover()
            .map_err(|error| StoreError(format!("failed to open {}: {error:#}", state.database_file().display())))
    }

    /// Leaves a database in an unsupported format unmodified.
    fn connect(state: &StateDir) -> anyhow::Result<Self> {
        recovery::recover_if_scheduled(state)?;
        let path = state.database_file();
        let file_id = create_database_file(state, &path)?;
        let mut connection =
            Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        connection.busy_timeout(Duration::from_secs(5))?;
        // Otherwise SQLite replans some cached statements for each set of parameters.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
        connection.set_prepared_statement_cache_capacity(96);
        let format = migration::read_supported_format(&connection)?;
        // With FULL, a commit is visible only after its sync. On macOS only a `fullfsync` reaches the disk.
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY;
             PRAGMA cache_size = -1024; PRAGMA journal_size_limit = 16777216;",
        )?;
        migration::migrate_database(&mut connection, state, format)?;
        let schema_version = read_schema_version(&connection)?;
        let has_sync_failure = get_sync_failure_marker(&path).exists().into();
        Ok(Self { connection, path, file_id, schema_version, has_sync_failure })
    }

    /// Must succeed before each write. After a failed sync, the operating system keeps the pages in its cache but
    /// never writes them. The next process to open the database would read them as a commit and append to it, and a
    /// power loss would then undo its synced commits. A checkpoint rewrites the pages, and empties the log.
    pub fn recover_from_sync_failure(&self) -> SqlResult<()> {
        if self.has_sync_failure.get() && !self.is_moved() {
            if self.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get("busy"))? {
                return Err(rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_BUSY), None));
            }
            let _ = fs::remove_file(get_sync_failure_marker(&self.path));
            self.has_sync_failure.set(false);
        }
        Ok(())
    }

    /// Whether the database's path no longer refers to the open file.
    pub fn is_moved(&self) -> bool {
        !self.path.metadata().is_ok_and(|metadata| os::get_file_id(&metadata) == self.file_id)
    }

    /// Whether another program has replaced the content of the open file. SQLite's backup API, and therefore
    /// `.restore`, increments the schema version of its destination.
    pub fn is_restored(&self) -> SqlResult<bool> {
        Ok(read_schema_version(&self.connection)? != self.schema_version)
    }

    /// Converts `error` for display, and schedules a recovery if `error` indicates corruption.
    pub fn handle_error(&self, state: &StateDir, error: &rusqlite::Error) -> StoreError {
        if is_corruption(error)
            && let Ok(_guard) = lock_database(state)
            && !self.is_moved()
        {
            let _ = recovery::schedule_recovery(state, error);
        }
        if error.sqlite_error().is_some_and(|error| error.extended_code.get() == ffi::SQLITE_IOERR_FSYNC) {
            let _ = os::private_file_options().create(true).open(get_sync_failure_marker(&self.path));
            self.has_sync_failure.set(true);
        }
        if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) {
            lock::resume_stopped_processes(state);
        }
        let hint = match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => ". Is the disk full or failing?",
            Some(ErrorCode::DatabaseBusy) => ". Is another program writing to it?",
            _ => "",
        };
        StoreError(format!("failed to access {}: {error}{hint}", self.path.display()))
    }
}

/// The file that informs later processes of a failed sync.
fn get_sync_failure_marker(database_path: &Path) -> PathBuf {
    database_path.with_extension("torn")
}

fn read_schema_version(connection: &Connection) -> SqlResult<i64> {
    connection.prepare_cached("PRAGMA schema_version")?.query_row([], |row| row.get(0))
}

/// Serializes creation, migration and recovery across processes.
fn lock_database(state: &StateDir) -> io::Result<fs::File> {
    os::create_private_dir(&state.run_dir())?;
    lock::acquire_lock(&state.run_dir().join("store.lock"))
}

/// Creates the file before SQLite does, so that it and the files that inherit its mode are private. Returns its ID.
fn create_database_file(state: &StateDir, path: &Path) -> io::Result<u64> {
    os::create_private_dir(&state.store_dir())?;
    if !path.exists() {
        os::private_file_options().create_new(true).open(path)?;
        os::sync_dir(&state.store_dir())?;
        os::sync_dir(state.path())?;
    }
    Ok(os::get_file_id(&path.metadata()?))
}
