//! A benchmarked program, and one MCP session with it.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use sluice_host::event::Event;
use sluice_host::mcp::{ClientInfo, ServerMessage, ServerProcess};
use tempfile::TempDir;
use tokio::process::Command;

const PEER_KINDS: [&str; 6] = ["webhook", "http", "telegram", "discord", "slack", "claude"];
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Peer {
    pub kind: String,
    pub name: String,
    pub command: Vec<String>,
}

impl Peer {
    pub fn parse(text: &str) -> Result<Self, String> {
        let parse = || {
            let (label, command) = text.split_once('=')?;
            let (kind, name) = label.split_once(':').unwrap_or((label, "peer"));
            let command = shlex::split(command).filter(|words| !words.is_empty() && PEER_KINDS.contains(&kind))?;
            Some(Self { kind: kind.into(), name: name.into(), command })
        };
        parse().ok_or_else(|| format!("expected KIND:NAME=COMMAND, where KIND is one of {}", PEER_KINDS.join(", ")))
    }
}

#[derive(Clone)]
pub struct Target {
    pub name: String,
    pub is_sluice: bool,
    channel: &'static str,
    command: Vec<String>,
    parent_directory: PathBuf,
}

/// A state directory, and the variables with which a target starts.
pub struct Environment<'a> {
    target: &'a Target,
    directory: TempDir,
    pub env: Vec<(String, String)>,
}

impl Target {
    pub fn for_sluice(channel: &'static str, program: &Path, parent_directory: &Path) -> Self {
        let (command, parent_directory) = (vec![program.display().to_string()], parent_directory.into());
        Self { name: "Sluice".into(), is_sluice: true, channel, command, parent_directory }
    }

    pub fn to_peer(&self, peer: &Peer) -> Self {
        Self { name: peer.name.clone(), is_sluice: false, command: peer.command.clone(), ..self.clone() }
    }

    pub fn create_environment(&self) -> Result<Environment<'_>> {
        let directory = TempDir::with_prefix_in("bench-", &self.parent_directory)?;
        let env = vec![(format!("{}_STATE_DIR", self.channel.to_uppercase()), directory.path().display().to_string())];
        Ok(Environment { target: self, directory, env })
    }
}

impl Environment<'_> {
    pub fn set_env(&mut self, key: &str, value: impl ToString) {
        self.env.push((key.into(), value.to_string()));
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write_access(&self, access: &Value) -> Result<()> {
        Ok(std::fs::write(self.get_path("access.json"), access.to_string())?)
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.target.command[0]);
        command.args(&self.target.command[1..]).args(arguments).envs(self.env.iter().cloned());
        command.env("HOME", self.directory.path()).env("NO_PROXY", "*").kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub async fn run_command(&self, arguments: &[&str]) -> Result<String> {
        let output = self.build_command(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).output().await?;
        // No plugin is installed here, which `doctor` reports as an error.
        let is_success = output.status.success() || (arguments[0] == "doctor" && output.status.code() == Some(1));
        ensure!(is_success, "`{}` failed: {}", arguments[0], String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    pub async fn start_session(&self) -> Result<Session> {
        let (command, start) = (self.build_command(&[]), Instant::now());
        let server = ServerProcess::spawn(command).with_context(|| format!("failed to start {}", self.target.name))?;
        run_with_timeout("`initialize`", server.initialize_connection(&ClientInfo::new("bench"))).await??;
        Ok(Session { startup_time: start.elapsed(), pid: server.child.id().unwrap_or_default(), server })
    }
}

pub struct Session {
    pub server: ServerProcess,
    pub pid: u32,
    /// The time from spawn to the `initialize` response.
    pub startup_time: Duration,
}

impl Session {
    pub async fn receive_event(&mut self) -> Result<Event> {
        loop {
            match run_with_timeout("an event", self.server.incoming.recv()).await? {
                Some(ServerMessage::Event(event)) => return Ok(event),
                Some(_) => {}
                None => bail!("the server exited"),
            }
        }
    }

    /// Waits for `count` events, individually or combined.
    pub async fn receive_events(&mut self, count: usize) -> Result<()> {
        let mut received_count = 0;
        while received_count < count {
            let event = self.receive_event().await?;
            received_count += event.get("digest").or(event.get("changes")).map_or(Ok(1), str::parse)?;
        }
        Ok(())
    }

    pub async fn call_tool(&self, name: &str, arguments: Value) -> Result<()> {
        let result = run_with_timeout(name, self.server.call_tool(name, arguments)).await??;
        ensure!(!result.is_error, "{name} failed: {}", result.text);
        Ok(())
    }

    pub async fn kill_server(&mut self) -> Result<()> {
        Ok(self.server.child.kill().await?)
    }
}

pub async fn run_with_timeout<T>(description: &str, future: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, future).await.with_context(|| format!("timed out waiting for {description}"))
}
