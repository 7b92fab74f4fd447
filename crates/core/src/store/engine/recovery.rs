//! Copies the readable rows of a corrupt database into a new one.
//!
//! The store's directory is first renamed, which stops every process from using it. The next process to open the store
//! builds the new database, and only then moves the corrupt one to its final name, so a crash repeats the recovery.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, ffi};

use crate::model::text::format_count;
use crate::state::{DATABASE_FILE_NAME, RECOVERY_REPORT_NAME, StateDir};
use crate::store::engine::migration;
use crate::store::engine::salvage::SalvageCopy;
use crate::store::error::SqlResult;
use crate::store::sql::sql;
use crate::sys::os;

/// Bounds the memory of the schema while leaf pages are read.
const MAX_DECLARED_PAGES: usize = 1000;

/// Renames the entire directory, so that the database file and its write-ahead log stay together.
pub fn schedule_recovery(state: &StateDir, error: &rusqlite::Error) -> io::Result<()> {
    fs::rename(state.store_dir(), state.recovery_dir())?;
    tracing::warn!("The store is corrupt ({error}). Copying its readable rows into a new one");
    Ok(())
}

pub fn recover_if_scheduled(state: &StateDir) -> Result<()> {
    let source_directory = state.recovery_dir();
    if !source_directory.exists() {
        return Ok(());
    }
    if !state.database_file().exists() {
        let report_path = source_directory.join(RECOVERY_REPORT_NAME);
        os::create_private_dir(&state.store_dir())?;
        let destination = tempfile::NamedTempFile::new_in(state.store_dir())?;
        // Not a `rusqlite::Error`, which the caller would attribute to the new database.
        let report = copy_database(state, &source_directory.join(DATABASE_FILE_NAME), destination.path())
            .map_err(|error| anyhow::anyhow!("failed to recover {}: {error:#}", source_directory.display()))?;
        fs::write(&report_path, &report).with_context(|| format!("failed to write {}", report_path.display()))?;
        destination.as_file().sync_all()?;
        destination.persist(state.database_file())?;
        os::sync_dir(&state.store_dir())?;
        tracing::warn!("{report}");
    }
    fs::rename(&source_directory, state.generate_quarantine_path())?;
    Ok(os::sync_dir(state.path())?)
}

/// Returns a report of how many waiting events were recovered, and which tables lost rows.
fn copy_database(state: &StateDir, source: &Path, destination: &Path) -> Result<String> {
    let mut connection = Connection::open(destination)?;
    connection.busy_timeout(Duration::from_secs(5))?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    // With `writable_schema`, SQLite tolerates a truncated file and unreadable entries of the schema.
    connection.execute_batch(
        "PRAGMA main.journal_mode = MEMORY; PRAGMA main.synchronous = OFF; PRAGMA writable_schema = ON",
    )?;
    let source_format = migration::create_schema(&connection, attach_source(&connection, source).ok())?;
    let triggers = drop_triggers(&connection)?;
    let damaged_tables = copy_tables(&connection, source, &state.store_dir())?;
    triggers.iter().try_for_each(|trigger| connection.execute_batch(trigger))?;
    let has_totals: bool = connection.query_row("SELECT count(*) > 0 FROM main.queues", [], |row| row.get(0))?;
    // If the table of queues is unreadable, its index still has their names.
    let copy_queue_names = "INSERT OR IGNORE INTO main.queues (id, name)
                            SELECT id, name FROM source.queues INDEXED BY sqlite_autoindex_queues_1";
    try_copy(connection.execute(copy_queue_names, []))?;
    let _ = connection.execute_batch("DETACH source");
    migration::migrate_database(&mut connection, state, source_format)?;
    let expected_count = has_totals.then(|| count_waiting_events(&connection)).transpose()?;
    connection.execute_batch(REPAIR_TOTALS)?;
    let recovered_count = count_waiting_events(&connection)?;
    let mut report = match expected_count {
        Some(expected_count) => {
            format!("Recovered {recovered_count} of {}", format_count(expected_count, "waiting event"))
        }
        None => format!("Recovered {}; the original count is unknown", format_count(recovered_count, "waiting event")),
    };
    if !damaged_tables.is_empty() {
        report += &format!(". Tables with unreadable rows: {}", damaged_tables.join(", "));
    }
    Ok(report)
}

/// Returns the names of the tables that have unreadable rows.
fn copy_tables(connection: &Connection, source: &Path, temporary_directory: &Path) -> Result<Vec<String>> {
    let query = "SELECT name, sql LIKE '%WITHOUT ROWID' FROM main.sqlite_schema
                 WHERE type = 'table' AND name NOT LIKE 'sqlite_%'";
    let mut tables: Vec<(String, bool)> =
        connection.prepare(query)?.query_map([], |row| row.try_into())?.collect::<SqlResult<_>>()?;
    let is_declared = |table: &str| connection.prepare(&format!("SELECT * FROM source.{table}")).is_ok();
    let undeclared_tables: Vec<_> = tables.extract_if(.., |(table, _)| !is_declared(table)).collect();
    let mut damaged_tables = copy_from_schema(connection, "source", &tables)?;
    if undeclared_tables.is_empty() && !damaged_tables.iter().any(|table| table == "events") {
        return Ok(damaged_tables);
    }
    let salvage_rows = || -> Result<Vec<String>> {
        let copy = SalvageCopy::create(source, temporary_directory)?;
        copy.attach(connection)?;
        copy.declare_tables(connection)?;
        let damaged_tables = copy_from_schema(connection, "salvage", &undeclared_tables)?;
        for pages in copy.leaf_pages.chunks(MAX_DECLARED_PAGES) {
            copy.declare_event_pages(connection, pages)?;
            // The rows of other tables lack the required columns, and are ignored or rejected.
            for page in pages {
                try_copy(
                    connection.execute(&format!("INSERT OR IGNORE INTO main.events SELECT * FROM page_{page}"), []),
                )?;
            }
        }
        connection.execute_batch("DETACH salvage")?;
        Ok(damaged_tables)
    };
    // The copy needs free disk space. Without it, the rows that were already copied are still used.
    damaged_tables.extend(salvage_rows().unwrap_or_else(|error| {
        tracing::warn!("failed to read the remaining pages of {}: {error:#}", source.display());
        undeclared_tables.iter().map(|(table, _)| table.clone()).collect()
    }));
    Ok(damaged_tables)
}

/// Each of `tables` has a name, and whether it is `WITHOUT ROWID`. Returns the names of those with unreadable rows.
fn copy_from_schema(connection: &Connection, schema: &str, tables: &[(String, bool)]) -> SqlResult<Vec<String>> {
    let copy_sequences = format!(
        "INSERT INTO main.sqlite_sequence SELECT name, seq FROM {schema}.sqlite_sequence
         WHERE name NOT IN (SELECT name FROM main.sqlite_sequence)"
    );
    try_copy(connection.execute(&copy_sequences, []))?;
    let mut damaged_tables = Vec::new();
    for (table, is_without_rowid) in tables {
        let copy_rows = if *is_without_rowid { copy_leading_rows } else { copy_rowid_ranges };
        if !copy_rows(connection, &format!("INSERT OR IGNORE INTO main.{table} SELECT * FROM {schema}.{table}"))? {
            damaged_tables.push(table.clone());
        }
    }
    Ok(damaged_tables)
}

/// Makes the copied rows consistent with each other.
const REPAIR_TOTALS: &str = sql!(
    "DELETE FROM events WHERE NOT json_valid(meta) OR NOT json_valid(coalesce(target, '0'));
     UPDATE events SET session =" NO_SESSION "
         WHERE status =" QUEUED "AND session NOT IN (SELECT id FROM processes);
     DELETE FROM counters WHERE rowid < (SELECT max(rowid) FROM counters);
     UPDATE counters SET
         last_event = max(last_event, (SELECT coalesce(max(id), 0) FROM events)),
         last_sequence_number = max(last_sequence_number, (SELECT coalesce(max(sequence_number), 0) FROM events)),
         file_bytes = (SELECT coalesce(sum(bytes), 0) FROM files);
     UPDATE queues SET (pending_count, pending_bytes) =
         (SELECT count(*), coalesce(sum(bytes), 0) FROM events WHERE status =" QUEUED "AND queue = queues.id);"
);

fn count_waiting_events(connection: &Connection) -> SqlResult<u64> {
    connection.query_row("SELECT max(coalesce(sum(pending_count), 0), 0) FROM queues", [], |row| row.get(0))
}

/// Returns the format of `source`.
fn attach_source(connection: &Connection, source: &Path) -> SqlResult<usize> {
    connection.execute("ATTACH ? AS source", [source.to_string_lossy()])?;
    // Waits for a commit that began before the directory was renamed.
    let _ = connection.execute_batch("BEGIN IMMEDIATE; COMMIT");
    connection.query_row("PRAGMA source.user_version", [], |row| row.get(0))
}

/// Returns the statements that create the triggers again. The copied rows already include their effects.
fn drop_triggers(connection: &Connection) -> SqlResult<Vec<String>> {
    let query = "SELECT name, sql FROM main.sqlite_schema WHERE type = 'trigger'";
    let triggers: Vec<(String, String)> =
        connection.prepare(query)?.query_map([], |row| row.try_into())?.collect::<SqlResult<_>>()?;
    triggers.iter().try_for_each(|(name, _)| connection.execute_batch(&format!("DROP TRIGGER main.{name}")))?;
    Ok(triggers.into_iter().map(|(_, statement)| statement).collect())
}

/// Returns whether a statement that copies rows succeeded. Only a failure to write the destination is an error.
fn try_copy(result: SqlResult<usize>) -> SqlResult<bool> {
    let is_write_error =
        |error: &ffi::Error| error.code == ErrorCode::DiskFull || error.extended_code.get() == ffi::SQLITE_IOERR_WRITE;
    match result {
        Err(error) if error.sqlite_error().is_some_and(is_write_error) => Err(error),
        result => Ok(result.is_ok()),
    }
}

/// Copies ranges of row IDs, which are narrowed around each unreadable row. Each statement is its own transaction,
/// because SQLite makes a transaction read-only once it has detected corruption. Returns whether all were copied.
fn copy_rowid_ranges(connection: &Connection, insert: &str) -> SqlResult<bool> {
    let insert = format!("{insert} WHERE rowid");
    // A range scan reads the row that follows the range, so a single row needs an equality.
    let (Ok(mut copy_range), Ok(mut copy_row)) =
        (connection.prepare(&format!("{insert} BETWEEN ? AND ?")), connection.prepare(&format!("{insert} = ?")))
    else {
        return Ok(false);
    };
    let (mut start, mut width, mut skipped_count, mut is_complete) = (0_i64, i64::MAX, 0_i64, true);
    while start < i64::MAX {
        let end = start.saturating_add(width);
        let is_copied =
            try_copy(if width == 1 { copy_row.execute([start]) } else { copy_range.execute([start, end - 1]) })?;
        // If the last page is unreadable, so is every greater ID. The minimum width grows to bound that search.
        if is_copied {
            (start, width, skipped_count) = (end, width.saturating_mul(2), 0);
        } else if width > (skipped_count / 256).max(1) {
            width /= 2;
        } else {
            skipped_count = skipped_count.saturating_add(width);
            (start, width, is_complete) = (end, (skipped_count / 256).max(1), false);
        }
    }
    Ok(is_complete)
}

/// Copies the rows that precede the first unreadable one. Returns whether there is none.
fn copy_leading_rows(connection: &Connection, insert: &str) -> SqlResult<bool> {
    const MAX_ROW_COUNT: i64 = 1 << 40;
    let insert = format!("{insert} LIMIT ? OFFSET ?");
    let (mut offset, mut limit) = (0, MAX_ROW_COUNT);
    while limit > 0 && offset < MAX_ROW_COUNT {
        if try_copy(connection.execute(&insert, [limit, offset]))? {
            offset += limit;
        }
        limit /= 2;
    }
    Ok(offset == MAX_ROW_COUNT)
}
