//! Runs a binary as an MCP server, connected through a socket pair as in Claude Code.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use sluice_host::event::Event;
use sluice_host::mcp::{ClientInfo, ServerMessage, ServerProcess};
use tokio::process::Command;

use super::test_env::TestEnv;
use super::wait::{run_with_timeout, wait_for_value, wait_until};

pub struct SessionBuilder<'a> {
    test_env: &'a TestEnv,
    pub command: Command,
    client: ClientInfo,
    holds_pings: bool,
}

impl<'a> SessionBuilder<'a> {
    pub fn new(test_env: &'a TestEnv) -> Self {
        let mut command = test_env.build_command();
        command.args(&test_env.flags);
        Self { test_env, command, client: ClientInfo::new("test-host"), holds_pings: false }
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, key: &str, value: &str) -> Self {
        self.command.env(key, value);
        self
    }

    pub fn project(mut self, name: &str) -> Self {
        self.command.current_dir(self.test_env.ensure_directory(name));
        self
    }

    pub fn client(mut self, name: &str) -> Self {
        self.client.name = name.into();
        self
    }

    /// Declares the `sluice/host` extension.
    pub fn with_extension(mut self, window: usize) -> Self {
        self.client.capabilities = serde_json::json!({ "experimental": { "sluice/host": { "window": window } } });
        self
    }

    /// Disables the host's automatic responses to pings.
    pub fn with_pings_held(mut self) -> Self {
        self.holds_pings = true;
        self
    }

    /// Runs the binary under a parent process named `claude` with `arguments`. Must be the first builder call.
    pub fn with_claude_parent(mut self, arguments: &[&str]) -> Self {
        self.command = self.test_env.build_command_for("/bin/sh".as_ref());
        let script = format!("'{}' {}; exit", self.test_env.binary.display(), self.test_env.flags.join(" "));
        self.command.arg0("claude").args(["-c", &script, "claude"]).args(arguments);
        self.client("claude-code")
    }

    /// Spawns the process without sending `initialize`.
    pub fn spawn(mut self) -> Session {
        let stderr_path = self.test_env.ensure_directory("logs").join(fastrand::u64(..).to_string());
        let (host_socket, server_socket) = UnixStream::pair().unwrap();
        let clone_socket = || Stdio::from(OwnedFd::from(server_socket.try_clone().unwrap()));
        let child = self
            .command
            .stdin(clone_socket())
            .stdout(clone_socket())
            .stderr(File::create(&stderr_path).unwrap())
            .spawn()
            .unwrap();
        host_socket.set_nonblocking(true).unwrap();
        let (output, input) = tokio::net::UnixStream::from_std(host_socket).unwrap().into_split();
        let pid = child.id().unwrap();
        let server = ServerProcess::from_streams(child, output, input);
        server.set_manual_ping_response(self.holds_pings);
        Session { server, pid, stderr_path, initialize_result: Value::Null }
    }

    /// Spawns the process and completes the handshake. `status` may not list the session yet.
    pub async fn initialize(mut self) -> Session {
        let client = std::mem::replace(&mut self.client, ClientInfo::new(""));
        let mut session = self.spawn();
        session.initialize_result =
            run_with_timeout("the handshake", session.server.initialize_connection(&client)).await.unwrap();
        session
    }

    /// Completes the handshake and waits until `status` lists the session.
    pub async fn start(self) -> Session {
        let test_env = self.test_env;
        let session = self.initialize().await;
        let is_listed = |status: Value| {
            status["processes"]
                .as_array()
                .unwrap()
                .iter()
                .any(|process| process["pid"] == session.pid && process["role"] != "listener")
        };
        wait_until("the session to be listed", async || is_listed(test_env.get_status().await)).await;
        session
    }
}

impl TestEnv {
    pub fn build_session(&self) -> SessionBuilder<'_> {
        SessionBuilder::new(self)
    }

    /// Spawns the `listen` command.
    pub fn spawn_listener(&self) -> Session {
        let mut builder = SessionBuilder { command: self.build_command(), ..self.build_session() };
        builder.command.arg("listen").args(&self.flags);
        builder.spawn()
    }
}

pub struct Session {
    pub server: ServerProcess,
    pub pid: u32,
    /// The result of `initialize`.
    pub initialize_result: Value,
    stderr_path: PathBuf,
}

impl Session {
    pub async fn receive_message(&mut self) -> ServerMessage {
        run_with_timeout("a message from the server", self.server.incoming.recv())
            .await
            .expect("the server closed stdout")
    }

    /// Asserts that the next message other than a ping is an event, and returns it.
    pub async fn receive_event(&mut self) -> Event {
        loop {
            match self.receive_message().await {
                ServerMessage::Event(event) => return event,
                ServerMessage::Ping(_) => {}
                other => panic!("expected an event, got {other:?}"),
            }
        }
    }

    pub async fn receive_text(&mut self) -> String {
        self.receive_event().await.content
    }

    /// Receives at least `count` events, expanding digests.
    pub async fn receive_events(&mut self, count: usize) -> Vec<Event> {
        let mut events = Vec::new();
        while events.len() < count {
            events.extend(expand_digest(self.receive_event().await));
        }
        events
    }

    /// Sends a ping and returns the messages received before its response, excluding the server's pings.
    pub async fn drain_messages(&mut self) -> Vec<ServerMessage> {
        run_with_timeout("a ping", self.server.request("ping", serde_json::json!({}))).await.unwrap();
        std::iter::from_fn(|| self.server.incoming.try_recv().ok())
            .filter(|message| !matches!(message, ServerMessage::Ping(_)))
            .collect()
    }

    /// Asserts that the call succeeds, and returns its text.
    pub async fn call_tool(&self, tool: &str, arguments: Value) -> String {
        let result = run_with_timeout(tool, self.server.call_tool(tool, arguments)).await.unwrap();
        assert!(!result.is_error, "{tool} failed: {}", result.text);
        result.text
    }

    /// Asserts that the call fails, and returns its error text.
    pub async fn call_failing_tool(&self, tool: &str, arguments: Value) -> String {
        let result = run_with_timeout(tool, self.server.call_tool(tool, arguments)).await.unwrap();
        assert!(result.is_error, "{tool} succeeded: {}", result.text);
        result.text
    }

    pub fn read_stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr_path).unwrap()).into_owned()
    }

    pub async fn wait_for_stderr(&self, expected: &str) -> String {
        wait_for_value(&format!("stderr to contain {expected:?}"), async || {
            Some(self.read_stderr()).filter(|text| text.contains(expected))
        })
        .await
    }

    pub fn get_pid(&self) -> Pid {
        Pid::from_raw(self.pid.cast_signed()).unwrap()
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(self.get_pid(), signal).unwrap();
    }

    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        run_with_timeout("the server to exit", self.server.child.wait()).await.unwrap()
    }

    /// Closes stdin, as an exiting host does. Returns the unread events.
    pub async fn close(mut self) -> Vec<Event> {
        self.server.close_stdin();
        assert!(self.wait_for_exit().await.success());
        self.read_remaining_events().await
    }

    /// Sends SIGKILL. Returns the unread events.
    pub async fn kill(mut self) -> Vec<Event> {
        self.send_signal(Signal::KILL);
        self.wait_for_exit().await;
        self.read_remaining_events().await
    }

    /// Sends SIGSTOP and waits until every thread has stopped.
    pub async fn suspend(&self) {
        self.send_signal(Signal::STOP);
        let is_stopped = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
        };
        wait_until("the process to stop", async || {
            fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap().flatten().all(is_stopped)
        })
        .await;
    }

    /// Returns user plus system CPU time, in units of 10 ms.
    pub fn read_cpu_ticks(&self) -> u64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid)).unwrap();
        stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    }

    async fn read_remaining_events(&mut self) -> Vec<Event> {
        self.server.set_read_enabled(true);
        let mut events = Vec::new();
        while let Some(incoming) = run_with_timeout("stdout to end", self.server.incoming.recv()).await {
            if let ServerMessage::Event(event) = incoming {
                events.extend(expand_digest(event));
            }
        }
        events
    }

    /// Reads a numeric field of `/proc/PID/status`, such as `VmHWM` in KB.
    pub fn read_proc_status_field(&self, name: &str) -> u64 {
        read_proc_status_field(&format!("/proc/{}/status", self.pid), name)
    }

    /// Sums the voluntary and involuntary context switches of all threads.
    pub fn count_context_switches(&self) -> u64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap().flatten();
        let count_switches = |path: String| {
            read_proc_status_field(&path, "voluntary_ctxt_switches")
                + read_proc_status_field(&path, "nonvoluntary_ctxt_switches")
        };
        threads.map(|thread| count_switches(format!("{}/status", thread.path().display()))).sum()
    }
}

fn read_proc_status_field(path: &str, name: &str) -> u64 {
    let status = fs::read_to_string(path).unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1)?.parse().ok()).unwrap_or(0)
}

impl Drop for Session {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("stderr of process {}:\n{}", self.pid, fs::read_to_string(&self.stderr_path).unwrap_or_default());
        }
        self.server.close_stdin();
    }
}

/// Returns the events in a digest, or `event` itself if it is not a digest.
pub fn expand_digest(event: Event) -> Vec<Event> {
    let Some(count) = event.get("digest") else { return vec![event] };
    let lines = match event.get("full_path") {
        Some(path) => fs::read_to_string(path).unwrap(),
        None => event.content.split_once('\n').unwrap().1.to_owned(),
    };
    let events: Vec<Event> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(events.len().to_string(), count);
    events
}
