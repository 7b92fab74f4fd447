//! The agent that `sluice-host` runs: the user's choice in `setup`, and its check.

use std::process::Stdio;

use crate::model::health::Diagnostic;
use crate::state::StateDir;
use crate::state::env::Env;
use crate::terminal::report::DiagnosticReport;

/// The agent that `setup` was asked to prepare the host route for. Unset on the plugin route.
pub const AGENT_VARIABLE: &str = "SLUICE_AGENT";
pub const AGENT_NAMES: [&str; 4] = ["claude", "codex", "gemini", "opencode"];
const HOST_BINARY: &str = "sluice-host";

pub fn get_chosen_agent(state: &StateDir) -> Option<String> {
    Env::load(state).ok()?.get(AGENT_VARIABLE).map(|agent| agent.to_lowercase())
}

pub fn format_host_command(platform: &str, agent: &str) -> String {
    format!("{HOST_BINARY} --channels {platform} --agent {agent}")
}

/// Runs `sluice-host --check`, which starts the agent and sends it no prompt.
pub async fn check_agent(agent: &str, report: &mut DiagnosticReport) {
    let mut command = tokio::process::Command::new(HOST_BINARY);
    command.args(["--check", "--agent", agent]).env("NO_COLOR", "1").stdin(Stdio::null()).kill_on_drop(true);
    match command.output().await {
        Ok(output) if output.status.success() => report.add_pass(String::from_utf8_lossy(&output.stdout).trim()),
        Ok(output) => {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let cause = stderr.trim().trim_start_matches("error: ");
            report.add_diagnostic(Diagnostic::error(format!("The agent {agent} is not ready: {cause}"), ""));
        }
        Err(error) => report.add_diagnostic(Diagnostic::error(
            format!("Failed to run {HOST_BINARY}: {error}"),
            format!("Install {HOST_BINARY} in a directory on PATH"),
        )),
    }
}
