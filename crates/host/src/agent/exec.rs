//! The `--exec` agent: a command that runs once for each turn, reads the message from stdin and prints the reply.

use std::fs::File;
use std::io::{Seek, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use sluice_types::escape::escape_mentions;
use sluice_types::extension::EndReason;
use sluice_types::text::is_control_or_bidi;
use tokio::io::AsyncReadExt;
use tokio::process::{ChildStdout, Command};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::agent::interface::{Agent, AgentSession, SessionOptions, SessionReporter};
use crate::agent::prompt::{Prompt, build_instructions};
use crate::limits::MAX_ANSWER_BYTES;
use crate::process::{self, PIPE_DRAIN_TIMEOUT, ProcessGroup};
use crate::tools::ChannelTools;
use crate::transcript;

pub struct ExecAgent {
    pub command: String,
    pub timeout: Duration,
}

#[async_trait]
impl Agent for ExecAgent {
    fn get_name(&self) -> &str {
        "a command"
    }

    fn has_history(&self) -> bool {
        false
    }

    async fn start_session(&self, options: SessionOptions, reporter: SessionReporter) -> Result<Box<dyn AgentSession>> {
        let (shell_command, timeout, cancellation) = (self.command.clone(), self.timeout, CancellationToken::new());
        let channel = options.channel.clone().context("a command needs a channel")?;
        Ok(Box::new(ExecSession { shell_command, timeout, options, channel, reporter, cancellation, task: None }))
    }
}

struct ExecSession {
    shell_command: String,
    timeout: Duration,
    options: SessionOptions,
    channel: Arc<ChannelTools>,
    reporter: SessionReporter,
    cancellation: CancellationToken,
    task: Option<tokio::task::JoinHandle<()>>,
}

#[async_trait]
impl AgentSession for ExecSession {
    fn send_prompt(&mut self, prompt: Prompt) {
        let server = &self.channel.server;
        let instructions = server.instructions.is_some().then(|| build_instructions(server));
        // Mentions are escaped for every command, because the host cannot tell which agent a script starts.
        let input = format!("{}\n", escape_mentions(&prompt.render_text(&server.name, instructions.as_deref())));
        let command = self.build_command(instructions.unwrap_or_default());
        let (timeout, cancellation, reporter) = (self.timeout, self.cancellation.clone(), self.reporter.clone());
        self.task = Some(tokio::spawn(async move {
            match run_command(command, &input, timeout, cancellation).await {
                Ok(text) => reporter.end_turn(EndReason::Completed, text),
                Err(reason) => reporter.end_turn(reason, String::new()),
            }
        }));
    }

    fn cancel_turn(&mut self) {
        self.cancellation.cancel();
    }

    async fn close(self: Box<Self>) {
        self.cancellation.cancel();
        if let Some(task) = self.task {
            let _ = task.await;
        }
    }
}

impl ExecSession {
    fn build_command(&self, instructions: String) -> Command {
        let chat_id = self.channel.chat_id.as_deref().unwrap_or_default();
        let mut command = Command::new("sh");
        command.arg("-c").arg(&self.shell_command).current_dir(&self.options.project_directory);
        command
            .env("SLUICE_SERVER", &self.channel.server.name)
            .env("SLUICE_CHAT_UUID", self.options.chat_uuid.to_string());
        command
            .env("SLUICE_CHAT_ID", chat_id.replace(is_control_or_bidi, " "))
            .env("SLUICE_INSTRUCTIONS", instructions);
        process::disable_event_delivery(&mut command);
        command
    }
}

/// Returns the reply. An error names only the kind of failure, because the output may be a stack trace with secrets.
async fn run_command(
    command: Command,
    input: &str,
    time_limit: Duration,
    cancellation: CancellationToken,
) -> Result<String, EndReason> {
    let (mut group, mut stdin, stdout) = spawn_command(command, input)
        .map_err(|error| EndReason::NotStarted(format!("the command could not be started: {error}")))?;
    let mut output = Vec::new();
    let completion = timeout(time_limit, collect_output(&mut group, stdout, &mut output));
    let to_error = |_| Err(anyhow!("the command timed out after {}", humantime::format_duration(time_limit)));
    let result = cancellation.run_until_cancelled(completion).await.map(|result| result.unwrap_or_else(to_error));
    let text = String::from_utf8_lossy(&output);
    let text = text.trim_end().trim_start_matches(['\r', '\n']);
    if let Some(Ok(())) = result {
        return Ok(text.into());
    }
    let exit_code = group.terminate().await.ok().and_then(|status| status.code());
    if output.len() <= MAX_ANSWER_BYTES {
        transcript::print_quoted(text);
    }
    // A shell exits with these codes if it cannot find or execute a program. A command that read its input may have acted.
    let is_input_unread = stdin.stream_position().is_ok_and(|position| position == 0);
    Err(match (result, exit_code) {
        (Some(Err(_)), Some(code @ (126 | 127))) if is_input_unread => {
            EndReason::NotStarted(format!("a program in --exec is missing or not executable (exit status: {code})"))
        }
        (Some(Err(error)), _) => EndReason::Failed(error.to_string()),
        _ => EndReason::Cancelled,
    })
}

/// Stdin is an unnamed file, whose offset shows whether the command has read from it.
fn spawn_command(command: Command, input: &str) -> std::io::Result<(ProcessGroup, File, ChildStdout)> {
    let mut stdin = tempfile::tempfile()?;
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;
    let (group, stdout) = ProcessGroup::spawn_with_stdin("agent", command, stdin.try_clone()?.into())?;
    Ok((group, stdin, stdout))
}

/// Reads `stdout` into `output` and waits for the command to exit. `output` is valid after cancellation.
async fn collect_output(group: &mut ProcessGroup, stdout: ChildStdout, output: &mut Vec<u8>) -> Result<()> {
    let mut stdout = stdout.take(MAX_ANSWER_BYTES as u64 + 1);
    tokio::select! {
        biased;
        result = stdout.read_to_end(output) => drop(result.context("the command's output could not be read")?),
        () = async { let _ = group.wait_for_leader().await; sleep(PIPE_DRAIN_TIMEOUT).await } => {}
    }
    ensure!(output.len() <= MAX_ANSWER_BYTES, "the command's output exceeds {} KB", MAX_ANSWER_BYTES >> 10);
    let status = group.wait_for_leader().await.context("the command's exit status could not be read")?;
    ensure!(status.success(), "the command failed ({status})");
    Ok(())
}
