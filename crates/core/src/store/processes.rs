//! The registry of the processes that use the store, and of their queues.

use std::net::SocketAddr;

use rusqlite::{Row, params};

use crate::model::health::Problem;
use crate::model::ids::{ProcessId, QueueId, SequenceNumber};
use crate::model::process::{QueueConfig, Role, RoleReason};
use crate::model::routing::{self, Session};
use crate::model::time::Timestamp;
use crate::state::lock;
use crate::store::define_handle;
use crate::store::engine::transaction::Tx;
use crate::store::error::{Result, SqlResult};
use crate::store::sql::sql;
use crate::store::sql_types::Json;
use crate::sys::os;

/// The key of the host name of a queue's most recently started session.
const LAST_HOST_KEY: &str = "last_host";

#[derive(Clone)]
pub(crate) struct ProcessRegistration {
    pub role: Role,
    pub name: String,
    pub project: String,
    pub reason: RoleReason,
    /// `None` if no host is attached.
    pub host_name: Option<String>,
    pub host_pid: Option<u32>,
    /// The host has no user who could confirm an event that was addressed to another project.
    pub is_unattended: bool,
}

pub(crate) struct QueueMembership {
    pub queue_id: QueueId,
    /// The last sequence number that was allocated when the process joined.
    pub backlog_end: SequenceNumber,
    /// The PID and fingerprint of a process in the queue whose configuration fingerprint differs. If there is one, the
    /// joining process is registered as a standby.
    pub conflicting_process: Option<(u32, String)>,
}

/// The part of a process's row that is needed to detect a suspension.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct ProcessEntry {
    pub id: ProcessId,
    pub pid: u32,
    pub role: Role,
    pub host_pid: Option<u32>,
    /// Whether routing skips the session.
    pub is_suspended: bool,
}

#[derive(Debug)]
pub struct Process {
    pub id: ProcessId,
    pub pid: u32,
    pub queue: Option<String>,
    pub role: Role,
    pub name: String,
    pub project: String,
    pub reason: RoleReason,
    pub started: Timestamp,
    /// Whether the process holds its queue's receiver lock.
    pub is_receiver: bool,
    /// Whether the process or its host is stopped, as by Ctrl-Z.
    pub is_suspended: bool,
    /// For display: the address or identity that the process is currently receiving with.
    pub receiving: Option<String>,
    /// The socket address that the process is currently listening on.
    pub listen_address: Option<SocketAddr>,
    pub problems: Vec<Problem>,
}

impl Process {
    fn from_row(row: &Row) -> SqlResult<Self> {
        let pids: [Option<u32>; 2] = [row.get("pid")?, row.get("host_pid")?];
        Ok(Self {
            id: row.get("id")?,
            pid: row.get("pid")?,
            queue: row.get("queue_name")?,
            role: row.get("role")?,
            name: row.get("name")?,
            project: row.get("project")?,
            reason: RoleReason { code: row.get("reason_code")?, message: row.get("reason")? },
            started: row.get("started")?,
            is_receiver: row.get("receiver")?,
            is_suspended: pids.into_iter().flatten().any(os::is_process_suspended),
            receiving: row.get("receiving")?,
            listen_address: row.get::<_, Option<Json<_>>>("listen_address")?.map(|Json(address)| address),
            problems: row.get::<_, Json<_>>("problems")?.0,
        })
    }
}

#[derive(Debug)]
pub struct QueueRecord {
    pub id: QueueId,
    pub name: String,
    pub pending_count: u64,
    pub pending_bytes: u64,
    /// The number of pending events that have no session.
    pub unrouted_count: u64,
}

define_handle!(Store::processes -> Processes);

impl Processes<'_> {
    /// Registers this process in a queue. If it rejoins with the same role, it keeps its name, rank and events.
    pub(crate) async fn join_queue(
        self,
        config: QueueConfig,
        mut registration: ProcessRegistration,
    ) -> Result<QueueMembership> {
        let join = move |tx: &mut Tx| {
            tx.remove_dead_processes()?;
            tx.execute("INSERT OR IGNORE INTO queues (name) VALUES (?)", [&config.queue])?;
            let queue_id = tx.query_value("SELECT id FROM queues WHERE name = ?", [&config.queue])?;
            let query = "SELECT pid, config_fingerprint FROM processes
                         WHERE queue = ? AND role != 'standby' AND config_fingerprint != ? AND id != ?";
            let conflicting_process = tx
                .query_row(query, params![queue_id, config.config_fingerprint, tx.process_id], |row| row.try_into())?
                .filter(|_| registration.role != Role::Standby);
            if conflicting_process.is_some() {
                (registration.role, registration.reason) = (Role::Standby, RoleReason::for_config_conflict());
            }
            register_process(tx, Some(queue_id), &config.config_fingerprint, &registration)?;
            Ok(QueueMembership { queue_id, backlog_end: tx.get_last_sequence_number()?, conflicting_process })
        };
        self.store.write(join).await
    }

    /// Registers this process without a queue, so that `status` can display the reason.
    pub(crate) async fn register_standby(self, registration: ProcessRegistration) -> Result<()> {
        let registration = ProcessRegistration { role: Role::Standby, ..registration };
        self.store.write(move |tx| register_process(tx, None, "", &registration)).await
    }

    /// Unregisters the processes that have exited, and reroutes their events.
    pub(crate) async fn remove_dead(self) -> Result<()> {
        self.store.write(|tx| tx.remove_dead_processes()).await
    }

    /// Sets [`Process::receiving`] and [`Process::listen_address`] for this process.
    pub async fn set_receiving(self, receiving: Option<String>, listen_address: Option<SocketAddr>) -> Result<()> {
        let update = "UPDATE processes SET receiving = ?, listen_address = ? WHERE id = ?";
        self.store
            .write(move |tx| tx.execute(update, params![receiving, listen_address.map(Json), tx.process_id]))
            .await
    }

    pub(crate) async fn set_problems(self, problems: Vec<Problem>) -> Result<()> {
        let update = "UPDATE processes SET problems = ? WHERE id = ?";
        self.store.write(move |tx| tx.execute(update, params![Json(problems), tx.process_id])).await
    }

    /// Returns the running processes of all queues, the longest-running first.
    pub async fn list_running(self) -> Result<Vec<Process>> {
        let list = |tx: &mut Tx| {
            let query = "SELECT processes.*, queues.name AS queue_name
                         FROM processes LEFT JOIN queues ON queue = queues.id ORDER BY rank";
            let mut processes = tx.query_rows(query, [], Process::from_row)?;
            processes.retain(|process| lock::is_process_alive(tx.state, process.id));
            Ok(processes)
        };
        self.store.read(list).await
    }

    /// Returns the registered processes of all queues, including those that have exited.
    pub(crate) async fn list_entries(self) -> Result<Vec<ProcessEntry>> {
        let query = "SELECT id, pid, role, host_pid, is_suspended FROM processes";
        let map_row = |row: &Row| {
            let (id, pid, role, host_pid, is_suspended) = row.try_into()?;
            Ok(ProcessEntry { id, pid, role, host_pid, is_suspended })
        };
        self.store.read(move |tx| tx.query_rows(query, [], map_row)).await
    }

    /// Returns the distinct host names of each queue's most recently started session.
    pub(crate) async fn list_last_hosts(self) -> Result<Vec<String>> {
        let query = "SELECT DISTINCT value FROM key_values WHERE name = ? ORDER BY value";
        self.store.read(move |tx| tx.query_column(query, [LAST_HOST_KEY])).await
    }

    pub async fn list_queues(self) -> Result<Vec<QueueRecord>> {
        let query = sql!("SELECT id, name, pending_count, pending_bytes,
                                 (SELECT count(*) FROM events WHERE" IS_UNROUTED "AND queue = queues.id)
                          FROM queues ORDER BY id");
        let map_row = |row: &Row| {
            let (id, name, pending_count, pending_bytes, unrouted_count) = row.try_into()?;
            Ok(QueueRecord { id, name, pending_count, pending_bytes, unrouted_count })
        };
        self.store.read(move |tx| tx.query_rows(query, [], map_row)).await
    }
}

fn register_process(
    tx: &mut Tx,
    queue: Option<QueueId>,
    config_fingerprint: &str,
    ProcessRegistration { role, name, project, reason, host_name, host_pid, is_unattended }: &ProcessRegistration,
) -> SqlResult<()> {
    let id = tx.process_id;
    tx.should_notify = true;
    let rejoin =
        "UPDATE processes SET reason = ?, reason_code = ?, receiver = FALSE, receiving = NULL, listen_address = NULL
                  WHERE id = ? AND queue IS ? AND role = ?";
    if tx.execute_and_check(rejoin, params![reason.message, reason.code, id, queue, role])? {
        return Ok(());
    }
    if let Some(previous_queue) = tx.unregister_process(id)? {
        tx.route_unrouted_events(previous_queue)?;
    }
    let session_queue = queue.filter(|_| *role == Role::Session);
    let peers = session_queue.map(|queue| tx.list_sessions(queue)).transpose()?.unwrap_or_default();
    let session =
        Session { id, name: routing::make_unique_name(name, &peers), project: project.clone(), is_suspended: false };
    let pid = std::process::id();
    tx.execute(
        "INSERT INTO processes (id, rank, pid, host_pid, queue, role, config_fingerprint, name, project, reason,
                                reason_code, started)
         VALUES (?, (SELECT coalesce(max(rank), 0) + 1 FROM processes), ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        params![
            id,
            pid,
            host_pid,
            queue,
            role,
            config_fingerprint,
            session.name,
            project,
            reason.message,
            reason.code,
            tx.now
        ],
    )?;
    let Some(queue) = session_queue else { return Ok(()) };
    if let Some(host_name) = host_name {
        tx.set_value(queue, LAST_HOST_KEY, host_name)?;
    }
    if peers.is_empty() && *is_unattended {
        tx.assign_chats_without_events(queue, &session)?;
    } else if peers.is_empty() {
        tx.assign_chats(queue, None, &session)?;
    }
    tx.route_unrouted_events(queue)
}
