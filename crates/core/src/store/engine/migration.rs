//! Database formats, and migration to the current one.

use anyhow::{Result, bail, ensure};
use rusqlite::{Connection, TransactionBehavior};

use crate::model::ids::ProcessId;
use crate::state::{StateDir, lock};

/// Entry `n` lists the scripts that migrate format `n` to `n + 1`. A released entry never changes.
const MIGRATIONS: [&[&str]; 2] = [
    &[include_str!("schema.sql")],
    &[
        include_str!("migrations/2_names_and_codes.sql"),
        include_str!("migrations/2_events.sql"),
        include_str!("migrations/2_delivery.sql"),
        include_str!("migrations/2_outbox.sql"),
        include_str!("migrations/2_turns.sql"),
        include_str!("migrations/2_prompts.sql"),
    ],
];
const CURRENT_FORMAT: usize = MIGRATIONS.len();

/// Returns the database's format, or an error if it is newer than [`CURRENT_FORMAT`]. Writes nothing.
pub fn read_supported_format(connection: &Connection) -> Result<usize> {
    let format = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(
        format <= CURRENT_FORMAT,
        "a newer Sluice wrote format {format}; this version supports format {CURRENT_FORMAT}. Upgrade Sluice"
    );
    Ok(format)
}

/// Creates the tables of `format` in an empty database, or the current ones if `format` is unknown. Returns the format.
pub fn create_schema(connection: &Connection, format: Option<usize>) -> rusqlite::Result<usize> {
    let format = format.filter(|format| (1..=CURRENT_FORMAT).contains(format)).unwrap_or(CURRENT_FORMAT);
    MIGRATIONS[..format].concat().into_iter().try_for_each(|script| connection.execute_batch(script))?;
    connection.pragma_update(None, "user_version", format)?;
    Ok(format)
}

/// Migrates from `format` to [`CURRENT_FORMAT`] in one transaction.
///
/// Fails while a registered process is running: it checked the format only when it opened the database.
pub fn migrate_database(connection: &mut Connection, state: &StateDir, format: usize) -> Result<()> {
    if format == CURRENT_FORMAT {
        return Ok(());
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    if format > 0
        && let Some(pid) = find_running_process(&transaction, state)?
    {
        bail!(
            "migration from format {format} to format {CURRENT_FORMAT} is blocked by a running older version of Sluice \
             (process {pid}). Stop or upgrade that process"
        );
    }
    MIGRATIONS[format..].concat().into_iter().try_for_each(|script| transaction.execute_batch(script))?;
    transaction.pragma_update(None, "user_version", CURRENT_FORMAT)?;
    Ok(transaction.commit()?)
}

fn find_running_process(connection: &Connection, state: &StateDir) -> rusqlite::Result<Option<u32>> {
    let mut statement = connection.prepare("SELECT id, pid FROM processes ORDER BY rank")?;
    let processes: Vec<(ProcessId, u32)> = statement.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
    Ok(processes.into_iter().find(|&(id, _)| lock::is_process_alive(state, id)).map(|(_, pid)| pid))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::origin::RejectionCode;

    #[test]
    fn migration_classifies_format_1_rejection_reasons() {
        let mut connection = Connection::open_in_memory().unwrap();
        connection.execute_batch(MIGRATIONS[0][0]).unwrap();
        let cases = [
            ("the sender is a shared stand-in, such as an anonymous admin", RejectionCode::SharedIdentity),
            ("the room needs a mention of the bot", RejectionCode::MentionRequired),
            ("the policy is disabled", RejectionCode::PolicyDisabled),
            ("app_mention is not among this sender's --events", RejectionCode::EventFiltered),
            ("`access set NAME --authors ID,ID` sets it", RejectionCode::AuthorNotAllowed),
            ("no sender has this path", RejectionCode::UnknownPath),
            ("the sender was removed", RejectionCode::SenderRemoved),
            ("an unknown credential", RejectionCode::InvalidCredential),
            ("this request needs a token even under --no-auth", RejectionCode::TokenRequired),
            ("the signature is wrong", RejectionCode::Other),
        ];
        for (reason, _) in cases {
            connection.execute("INSERT INTO drops VALUES (1, 'sender', '', ?, NULL, 1, 0)", [reason]).unwrap();
        }
        // No process is registered, so the state directory is not accessed.
        migrate_database(&mut connection, &StateDir::from_path("unused".as_ref()), 1).unwrap();
        for (reason, expected) in cases {
            let code = connection.query_row("SELECT code FROM rejections WHERE reason = ?", [reason], |row| row.get(0));
            assert_eq!(code.ok(), Some(expected), "{reason}");
        }
    }
}
