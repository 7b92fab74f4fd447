//! `doctor`: checks each condition that can prevent delivery, in the order of a message's path.

pub mod agent;
pub mod claude_code;

use anyhow::{Result, ensure};
use serde_json::json;
use sluice_types::text::sanitize_line;

use crate::claude_code::format_launch_command;
use crate::claude_code::launch::CLAUDE_CODE;
use crate::cli::channel_setup::{ChannelSetup, format_binary_name};
use crate::cli::doctor::agent::{check_agent, format_host_command, get_chosen_agent};
use crate::cli::doctor::claude_code::check_claude_code;
use crate::cli::status::Status;
use crate::model::health::Diagnostic;
use crate::model::process::{Role, RoleReasonCode};
use crate::model::text::format_count;
use crate::model::time::{Timestamp, format_duration};
use crate::print_line;
use crate::state::StateDir;
use crate::store::Store;
use crate::store::events::history::RejectionRecord;
use crate::sys::os;
use crate::terminal::report::{DiagnosticReport, quote_shell_path};

const MAX_REJECTIONS: u32 = 10;

pub(super) async fn run_doctor<C: ChannelSetup>(state: &StateDir, json: bool) -> Result<()> {
    use std::env::consts::{ARCH, OS};
    let (binary, version) = (format_binary_name(C::NAME), env!("CARGO_PKG_VERSION"));
    let mut report = if json { DiagnosticReport::without_output() } else { DiagnosticReport::new() };
    if !json {
        print_line!("{binary} {version} on {OS} {ARCH}");
    }
    report.add_heading("Channel");
    check_file_permissions(state, &mut report);
    C::run_diagnostics(state, &mut report).await;
    // `Status::load` reports an unreadable store.
    let (store, agent) = (Store::open_existing(state).await.ok().flatten(), get_chosen_agent(state));
    let uses_claude_code = check_route(C::NAME, agent.as_deref(), store.as_ref(), &mut report).await;
    report.add_heading("Sessions");
    let launch_command =
        agent.map_or_else(|| format_launch_command(C::NAME), |agent| format_host_command(C::NAME, &agent));
    check_sessions(&Status::load(state, C::list_config_errors(state)).await, &binary, &launch_command, &mut report);
    if let Some(store) = &store
        && let Ok(rejections) = store.history().list_rejections(MAX_REJECTIONS).await
        && !rejections.is_empty()
    {
        report.add_heading("Recent rejections");
        for rejection in rejections.iter().rev() {
            let suggestion = C::suggest_fix(rejection, state).unwrap_or_default();
            report.add_diagnostic(Diagnostic::warning(format_rejection(rejection), suggestion));
        }
    }
    let error_count = report.iterate_errors().count() as u64;
    if json {
        let checks = report.get_checks();
        let summary = json!({ "program": binary, "version": version, "os": OS, "arch": ARCH, "errors": error_count, "checks": checks });
        print_line!("{summary:#}");
    } else if error_count > 0 {
        print_line!("");
    } else if uses_claude_code {
        print_line!(
            "\nNo errors found. This does not check whether your account may use channels: Claude Code reports that at launch."
        );
    } else {
        print_line!("\nNo errors found.");
    }
    ensure!(error_count == 0, "found {}", format_count(error_count, "error"));
    Ok(())
}

/// Checks the chosen `agent`, and Claude Code if it is the likely host. Returns whether it is.
async fn check_route(
    platform: &str,
    agent: Option<&str>,
    store: Option<&Store>,
    report: &mut DiagnosticReport,
) -> bool {
    let hosts = match store {
        Some(store) => store.processes().list_last_hosts().await.unwrap_or_default(),
        None => Vec::new(),
    };
    let uses_claude_code = hosts.iter().any(|host| host == CLAUDE_CODE) || (hosts.is_empty() && agent.is_none());
    if let Some(agent) = agent {
        report.add_heading("Agent");
        check_agent(agent, report).await;
    }
    if uses_claude_code {
        report.add_heading("Claude Code");
        check_claude_code(platform, report);
    } else if agent.is_none() {
        report.add_heading("Claude Code");
        report.add_pass(format!("The most recent host is {}, which this section does not affect", hosts.join(", ")));
        report.report_as_warnings(|report| check_claude_code(platform, report));
    }
    uses_claude_code
}

fn check_file_permissions(state: &StateDir, report: &mut DiagnosticReport) {
    let paths = [state.path().to_owned(), state.env_file(), state.access_file()];
    let errors = paths.iter().filter(|path| path.metadata().is_ok_and(|file| os::is_shared(&file))).map(|path| {
        let suggestion = format!("chmod go-rwx {}", quote_shell_path(path));
        Diagnostic::error(format!("Other users have access to {}", path.display()), suggestion)
    });
    let condition = if state.path().exists() { "is private" } else { "will be created when it is needed" };
    report.add_check(format!("The state directory {} {condition}", state.path().display()), errors);
}

fn check_sessions(status: &Status, binary: &str, launch_command: &str, report: &mut DiagnosticReport) {
    for queue in &status.queues {
        if let Some((pid, receiving)) = queue.receiver.zip(queue.receiving.as_ref()) {
            report.add_pass(format!("Process {pid} is receiving {receiving}"));
        }
    }
    if status.queues.iter().all(|queue| queue.receiver.is_none()) {
        let suggestion = format!("Launch `{launch_command}`, or queue events with `{binary} listen`");
        report.add_diagnostic(Diagnostic::warning("No process is receiving", suggestion));
    }
    let has_session = status.processes.iter().any(|process| process.role == Role::Session);
    for process in &status.processes {
        let session = format!("The session in {} (process {})", process.project, process.pid);
        match process.role {
            Role::Session => report.add_pass(format!("{session} receives events: {}", process.reason)),
            // The problems of a process are listed below.
            Role::Standby if process.problems.is_empty() => {
                let suggestion = match process.reason_code {
                    RoleReasonCode::EnvOverride => "Unset SLUICE_CHANNEL".into(),
                    _ => format!("Launch it as `{launch_command}`"),
                };
                let diagnostic = Diagnostic::error(format!("{session} stands by: {}", process.reason), suggestion);
                // A standby session is normal while another session receives events.
                report.add_diagnostic(Diagnostic { is_error: !has_session, ..diagnostic });
            }
            Role::Standby | Role::Listener => {}
        }
    }
    status.iterate_problems().for_each(|problem| report.add_problem(problem));
    let warnings = status.queues.iter().filter(|queue| queue.waiting > 0).map(|queue| {
        let message = format!("{} waiting in {}", format_count(queue.waiting, "event"), queue.name);
        match queue.waiting_without_session {
            0 => Diagnostic::warning(message, "None, unless this persists: the session has not read them yet"),
            unrouted_count => Diagnostic::warning(
                format!("{message}, {unrouted_count} with no session to go to"),
                format!("Launch `{launch_command}` in the project that they are for. `{binary} log` lists them"),
            ),
        }
    });
    report.add_check("No event is waiting", warnings);
    for backlog in status.queues.iter().filter_map(|queue| queue.format_outbound_backlog()) {
        let suggestion = format!(
            "They are retried while a session or `{binary} listen` runs. `{binary} log --state queued` lists them"
        );
        report.add_diagnostic(Diagnostic::warning(backlog, suggestion));
    }
    for queue in status.queues.iter().filter(|queue| queue.outbound_failed > 0) {
        // The reason quotes the message's text, which `doctor` does not print.
        let message = format!("{} failed recently", format_count(queue.outbound_failed, "outbound message"));
        report.add_diagnostic(Diagnostic::warning(message, format!("`{binary} log --state failed` gives the reasons")));
    }
}

fn format_rejection(RejectionRecord { origin, name, reason, count, last_at, .. }: &RejectionRecord) -> String {
    let name = name.as_ref().map(|name| format!(" ({})", sanitize_line(name, 40))).unwrap_or_default();
    let room = origin.room.as_ref().map(|room| format!(" in {room}")).unwrap_or_default();
    let (count, age) = (format_count(*count, "time"), format_duration(Timestamp::now().duration_since(*last_at)));
    format!("{}{name}{room}: {reason} ({count}, last {age} ago)", origin.sender)
}
