//! The process of an agent that serves a whole session.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::agent::interface::{AgentEvent, SessionReporter};
use crate::process::{self, PIPE_DRAIN_TIMEOUT, ProcessGroup};

/// How long an agent has to save its session after its stdin closes, before it gets SIGTERM.
const EOF_EXIT_TIMEOUT: Duration = Duration::from_millis(500);

pub struct AgentProgram {
    pub name: String,
    pub executable: String,
    pub arguments: Vec<String>,
    /// What a user does if the program is missing or does not speak its protocol.
    pub install_advice: String,
    pub login_advice: &'static str,
    /// The shell command that continues a session, without the session's ID.
    pub resume_command: Option<&'static str>,
}

impl AgentProgram {
    pub fn build_command(&self, project_directory: &Path) -> Command {
        let mut command = Command::new(&self.executable);
        command.args(&self.arguments).current_dir(project_directory);
        process::disable_event_delivery(&mut command);
        // The plugins' hooks then refuse `/PLATFORM:access`, which a chat could otherwise run as a skill.
        command.env("SLUICE_HOSTED", "1");
        command
    }

    /// Starts `command`, and runs `serve` on its pipes until either ends. The exit is reported to `reporter`.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(
        &self,
        command: Command,
        reporter: SessionReporter,
        serve: impl FnOnce(ChildStdin, ChildStdout) -> F,
    ) -> Result<AgentProcess> {
        ensure!(command.as_std().get_current_dir().is_none_or(Path::is_dir), "the project's directory does not exist");
        let (mut group, stdin, stdout) =
            ProcessGroup::spawn(&self.name, command).map_err(|error| match error.kind() {
                ErrorKind::NotFound => anyhow!("{} was not found in PATH. {}", self.executable, self.install_advice),
                _ => anyhow!("failed to run {}: {error}", self.executable),
            })?;
        // Without the box, the task would hold two copies of this large future.
        let (connection, (close_sender, close_receiver)) = (Box::pin(serve(stdin, stdout)), oneshot::channel());
        let task = tokio::spawn(async move {
            tokio::select! {
                () = connection => {}
                () = async { let _ = group.wait_for_leader().await; sleep(PIPE_DRAIN_TIMEOUT).await } => {}
                _ = close_receiver => {}
            }
            let _ = timeout(EOF_EXIT_TIMEOUT, group.wait_for_leader()).await;
            let status = group.terminate().await.map_or_else(|error| error.to_string(), |status| status.to_string());
            reporter.send_event(AgentEvent::Exited(status.clone()));
            status
        });
        Ok(AgentProcess { close_sender, task })
    }

    /// Ends a `process` whose connection closed during the handshake, and describes the failure.
    pub async fn explain_early_exit(&self, process: AgentProcess) -> anyhow::Error {
        let status = process.close().await.unwrap_or_else(|error| error.to_string());
        anyhow!("{} exited while it was starting ({status}). {}", self.name, self.install_advice)
    }

    /// `session_id` comes from the agent, so it is shown only if it is safe in a shell.
    pub fn format_resume_command(&self, session_id: &str) -> Option<String> {
        let is_safe = session_id.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'));
        self.resume_command.filter(|_| is_safe).map(|command| format!("{command} {session_id}"))
    }
}

/// Dropping it ends the process group in the background.
pub struct AgentProcess {
    close_sender: oneshot::Sender<()>,
    task: JoinHandle<String>,
}

impl AgentProcess {
    /// Ends the process group, and returns the leader's exit status.
    pub async fn close(self) -> Result<String> {
        drop(self.close_sender);
        self.task.await.context("the agent's task failed")
    }
}
