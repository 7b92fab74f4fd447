//! `status`: the receiver, the attached sessions, the pending events and the current problems.
//!
//! The field names of these structs are the keys of `status --json`.

use std::time::Duration;

use anyhow::Result;
use serde::{Serialize, Serializer};
use sluice_types::text::sanitize_line;

use crate::model::health::{HealthComponent, Problem};
use crate::model::process::{Role, RoleReasonCode};
use crate::model::text::format_count;
use crate::model::time::{Timestamp, format_duration};
use crate::print_line;
use crate::state::env::Env;
use crate::state::limits::Limits;
use crate::state::{RECOVERY_REPORT_NAME, StateDir, metadata, read_text};
use crate::store::processes::Process;
use crate::store::{Store, error};
use crate::terminal::style::{BOLD, DIM, ERROR, SUCCESS, WARNING};

/// How long a failed outbound message is shown.
const FAILURE_WINDOW: Duration = Duration::from_hours(24);

#[derive(Serialize)]
pub(super) struct Status {
    pub state_dir: String,
    pub queues: Vec<QueueStatus>,
    pub processes: Vec<ProcessStatus>,
    #[serde(serialize_with = "serialize_messages")]
    pub problems: Vec<Problem>,
}

#[derive(Serialize)]
pub(super) struct QueueStatus {
    pub name: String,
    /// The PID of the process that holds the receiver lock.
    pub receiver: Option<u32>,
    /// The receiver's address or account. `None` while it is disconnected.
    pub receiving: Option<String>,
    pub waiting: u64,
    pub waiting_bytes: u64,
    pub waiting_without_session: u64,
    /// The number of outbound messages that have not been sent yet.
    pub outbound_waiting: u64,
    /// The age of the oldest one.
    pub outbound_age_seconds: Option<u64>,
    pub outbound_error: Option<String>,
    /// The number of outbound messages that failed within `FAILURE_WINDOW`.
    pub outbound_failed: u64,
    /// The reason of the last one.
    pub outbound_failure: Option<String>,
}

impl QueueStatus {
    /// Returns `None` if no outbound message is waiting.
    pub fn format_outbound_backlog(&self) -> Option<String> {
        let age = format_duration(Duration::from_secs(self.outbound_age_seconds?));
        let error = self.outbound_error.as_ref().map(|error| format!(". Last error: {}", sanitize_line(error, 300)));
        let count = format_count(self.outbound_waiting, "outbound message");
        Some(format!("{count} waiting, the oldest for {age}{}", error.unwrap_or_default()))
    }

    /// Returns `None` if no outbound message has failed recently.
    pub fn format_outbound_failures(&self) -> Option<String> {
        let reason = sanitize_line(self.outbound_failure.as_ref()?, 300);
        let (count, hours) = (format_count(self.outbound_failed, "outbound message"), FAILURE_WINDOW.as_secs() / 3600);
        Some(format!("{count} failed in the last {hours} hours. Last error: {reason}"))
    }
}

#[derive(Serialize)]
pub(super) struct ProcessStatus {
    pub pid: u32,
    pub queue: Option<String>,
    pub role: Role,
    pub name: String,
    pub project: String,
    pub reason: String,
    #[serde(skip)]
    pub reason_code: RoleReasonCode,
    pub started: String,
    #[serde(serialize_with = "serialize_messages")]
    pub problems: Vec<Problem>,
}

fn serialize_messages<S: Serializer>(problems: &[Problem], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(problems.iter().map(|problem| &problem.message))
}

impl Status {
    /// `problems` are the channel's configuration errors.
    pub async fn load(state: &StateDir, mut problems: Vec<Problem>) -> Self {
        let state_dir = state.path().display().to_string();
        let mut status = Self { state_dir, queues: Vec::new(), processes: Vec::new(), problems: Vec::new() };
        problems.extend(status.read_store(state).await.err().map(|error| Problem::new(HealthComponent::Store, error)));
        problems.extend(match Env::load(state) {
            Ok(env) => Limits::from_env(&env).err().map(|error| Problem::new(HealthComponent::Options, error)),
            Err(error) => Some(Problem::new(HealthComponent::Settings, error)),
        });
        problems.extend(metadata::find_write_error(state).map(|error| Problem::new(HealthComponent::Store, error)));
        problems.extend(state.list_quarantined_stores().iter().map(|path| {
            let report = read_text(&path.join(RECOVERY_REPORT_NAME)).ok().flatten();
            let report = report.as_deref().unwrap_or("Its waiting events were not delivered");
            let message =
                format!("A corrupt store was moved to {}. {report}. Delete it to clear this error", path.display());
            Problem { code: HealthComponent::Store, message }
        }));
        for problem in problems {
            if !status.iterate_problems().any(|existing| existing.message == problem.message) {
                status.problems.push(problem);
            }
        }
        status
    }

    pub fn iterate_problems(&self) -> impl Iterator<Item = &Problem> {
        self.problems.iter().chain(self.processes.iter().flat_map(|process| &process.problems))
    }

    async fn read_store(&mut self, state: &StateDir) -> error::Result<()> {
        let Some(store) = Store::open_existing(state).await? else { return Ok(()) };
        let processes = store.processes().list_running().await?;
        for queue in store.processes().list_queues().await? {
            let filter_processes = || processes.iter().filter(|process| process.queue.as_ref() == Some(&queue.name));
            let receiver = filter_processes().find(|process| process.is_receiver);
            let has_session = filter_processes().any(|process| process.role == Role::Session);
            let backlog = store.log().get_outbound_backlog(queue.id).await?;
            let (outbound_failed, outbound_failure) =
                store.log().count_outbound_failures(queue.id, Timestamp::now().minus(FAILURE_WINDOW)).await?;
            self.queues.push(QueueStatus {
                outbound_failed,
                outbound_failure,
                outbound_waiting: backlog.count,
                outbound_age_seconds: backlog.oldest_at.map(|at| Timestamp::now().duration_since(at).as_secs()),
                outbound_error: backlog.last_error,
                receiver: receiver.map(|process| process.pid),
                receiving: receiver.and_then(|process| process.receiving.clone()),
                waiting: queue.pending_count,
                waiting_bytes: queue.pending_bytes,
                waiting_without_session: if has_session { queue.unrouted_count } else { queue.pending_count },
                name: queue.name,
            });
        }
        self.processes = processes.into_iter().map(ProcessStatus::from).collect();
        Ok(())
    }
}

impl From<Process> for ProcessStatus {
    fn from(process: Process) -> Self {
        let Process { pid, queue, role, name, project, reason, started, mut problems, is_suspended, .. } = process;
        if role != Role::Standby && is_suspended {
            let message =
                format!("Process {pid} or its host is suspended, as by Ctrl-Z, so its events wait. Resume or end it");
            problems.push(Problem { code: HealthComponent::Delivery, message });
        }
        let (reason, reason_code, started) = (reason.message, reason.code, started.to_string());
        Self { pid, queue, role, name, project, reason, reason_code, started, problems }
    }
}

pub(super) fn print_status(status: &Status, platform: &str, json: bool) -> Result<()> {
    if json {
        print_line!("{}", serde_json::to_string_pretty(status)?);
        return Ok(());
    }
    print_line!("{DIM}State directory: {}{DIM:#}", status.state_dir);
    let filter_processes =
        |queue: Option<String>| status.processes.iter().filter(move |process| process.queue == queue);
    for queue in &status.queues {
        print_line!("\n{BOLD}{}{BOLD:#}", queue.name);
        match (queue.receiver, &queue.receiving) {
            (Some(pid), Some(receiving)) => {
                print_line!("  {SUCCESS}Receiving{SUCCESS:#} {} (process {pid})", sanitize_line(receiving, 200))
            }
            (Some(pid), None) => print_line!("  {ERROR}Not receiving{ERROR:#}, though process {pid} holds the lock"),
            (None, _) => print_line!(
                "  {WARNING}Not receiving{WARNING:#}: start a session with this channel, or `sluice-{platform} listen`"
            ),
        }
        match queue.waiting_without_session {
            0 => print_line!("  {} waiting", format_count(queue.waiting, "event")),
            unrouted_count => {
                print_line!(
                    "  {} waiting, {unrouted_count} with no session to go to",
                    format_count(queue.waiting, "event")
                )
            }
        }
        for warning in [queue.format_outbound_backlog(), queue.format_outbound_failures()].iter().flatten() {
            print_line!("  {WARNING}{warning}{WARNING:#}");
        }
        filter_processes(Some(queue.name.clone())).for_each(print_process);
    }
    if status.queues.is_empty() {
        print_line!("\n{WARNING}Not receiving{WARNING:#}: this channel has not run yet");
    }
    filter_processes(None).for_each(print_process);
    for problem in &status.problems {
        print_line!("\n{ERROR}Problem:{ERROR:#} {}", sanitize_line(&problem.message, 1000));
    }
    Ok(())
}

fn print_process(process: &ProcessStatus) {
    let (pid, project, reason) =
        (process.pid, sanitize_line(&process.project, 200), sanitize_line(&process.reason, 300));
    match process.role {
        Role::Session => {
            print_line!("  Session {BOLD}{}{BOLD:#} in {project} (process {pid}): {reason}", process.name)
        }
        Role::Listener => print_line!("  Listener (process {pid}): {reason}"),
        Role::Standby => print_line!("  {WARNING}Standing by{WARNING:#} in {project} (process {pid}): {reason}"),
    }
    for problem in &process.problems {
        print_line!("    {ERROR}Problem:{ERROR:#} {}", sanitize_line(&problem.message, 1000));
    }
}
