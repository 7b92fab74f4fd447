//! A transaction, with query helpers and the side effects of its commit.

use rusqlite::types::FromSql;
use rusqlite::{CachedStatement, Connection, OptionalExtension, Params, Row};

use crate::model::ids::ProcessId;
use crate::model::time::Timestamp;
use crate::state::StateDir;
use crate::state::inbox::InboxFile;
use crate::store::error::SqlResult;

pub struct Tx<'a> {
    connection: &'a Connection,
    pub state: &'a StateDir,
    /// The ID of this process.
    pub process_id: ProcessId,
    pub now: Timestamp,
    pub has_new_events: bool,
    /// Whether the commit must notify change subscribers in all processes.
    pub should_notify: bool,
    pub files_to_keep: Vec<InboxFile>,
    /// File names in `inbox/`.
    pub files_to_delete: Vec<String>,
}

impl<'a> Tx<'a> {
    /// Executes `begin_statement`.
    pub(super) fn begin(
        connection: &'a Connection,
        state: &'a StateDir,
        process_id: ProcessId,
        begin_statement: &str,
    ) -> SqlResult<Self> {
        connection.prepare_cached(begin_statement)?.execute([])?;
        // Read with the write lock held, so that times increase in commit order.
        let now = Timestamp::now();
        let (has_new_events, should_notify, files_to_keep, files_to_delete) = Default::default();
        Ok(Self { connection, state, process_id, now, has_new_events, should_notify, files_to_keep, files_to_delete })
    }

    /// Undoes the changes of `operation` if it fails. The outer error means that the transaction cannot continue.
    pub(super) fn run_in_savepoint(
        &mut self,
        operation: impl FnOnce(&mut Self) -> SqlResult<()>,
    ) -> SqlResult<SqlResult<()>> {
        let (kept_count, deleted_count) = (self.files_to_keep.len(), self.files_to_delete.len());
        self.execute("SAVEPOINT job", [])?;
        let result = operation(self);
        if result.is_err() {
            // After an I/O error, SQLite may already have rolled back the entire transaction.
            if self.execute("ROLLBACK TO job", []).is_err() {
                return result.map(Ok);
            }
            self.files_to_keep.truncate(kept_count);
            self.files_to_delete.truncate(deleted_count);
        }
        self.execute("RELEASE job", []).map(|()| result)
    }

    pub fn prepare(&self, sql: &str) -> SqlResult<CachedStatement<'_>> {
        self.connection.prepare_cached(sql)
    }

    pub fn execute(&self, sql: &str, params: impl Params) -> SqlResult<()> {
        self.prepare(sql)?.execute(params).map(drop)
    }

    /// Returns whether the statement changed any row.
    pub fn execute_and_check(&self, sql: &str, params: impl Params) -> SqlResult<bool> {
        Ok(self.prepare(sql)?.execute(params)? > 0)
    }

    pub fn query_row<T>(
        &self,
        sql: &str,
        params: impl Params,
        map_row: impl FnOnce(&Row) -> SqlResult<T>,
    ) -> SqlResult<Option<T>> {
        self.prepare(sql)?.query_row(params, map_row).optional()
    }

    pub fn query_rows<T>(
        &self,
        sql: &str,
        params: impl Params,
        map_row: impl FnMut(&Row) -> SqlResult<T>,
    ) -> SqlResult<Vec<T>> {
        self.prepare(sql)?.query_map(params, map_row)?.collect()
    }

    /// Returns the first column of every row.
    pub fn query_column<T: FromSql>(&self, sql: &str, params: impl Params) -> SqlResult<Vec<T>> {
        self.query_rows(sql, params, |row| row.get(0))
    }

    /// Returns the first column of the first row, which must exist.
    pub fn query_value<T: FromSql>(&self, sql: &str, params: impl Params) -> SqlResult<T> {
        self.prepare(sql)?.query_row(params, |row| row.get(0))
    }

    pub fn query_optional<T: FromSql>(&self, sql: &str, params: impl Params) -> SqlResult<Option<T>> {
        self.query_value(sql, params).optional()
    }
}
