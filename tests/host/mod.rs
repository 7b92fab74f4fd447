//! Tests of `sluice-host` with scripted servers and with Sluice's own servers.

mod agents;
#[cfg(feature = "telegram")]
mod chat_commands;
mod claude_per_chat;
mod console;
mod limits;
mod policy;
#[cfg(feature = "telegram")]
mod projects;
mod prompt;
mod settings;
mod soak;
mod turns;
mod webhook_integration;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Child;

use crate::support::{TestEnv, run_with_timeout, wait_for_value, wait_until};

const HOST_BINARY: &str = env!("CARGO_BIN_EXE_sluice-host");
// Settings files, relative to the root of the test environment.
const USER: &str = "home/.sluice/settings.json";
const PROJECT: &str = "project/.sluice/settings.json";
const LOCAL: &str = "project/.sluice/settings.local.json";
const MANAGED: &str = "managed.json";
/// `MANAGED`, relative to the host's working directory.
const MANAGED_ARGUMENT: &str = "../managed.json";

/// An agent that replies with the first line of the message.
const ECHO: &str = "sed -n 2p";
/// Like `ECHO`, but appends the line to the file `turns` and then blocks until the file `go` exists.
const BLOCKING_ECHO: &str = r#"read -r tag; read -r text; echo "$text" >>turns
    until [ -e go ] || [ ! -e turns ]; do sleep 0.02; done; echo "$text""#;

/// The flags that select each scripted agent: one speaks Claude Code's protocol, and one speaks ACP.
pub(crate) const AGENT_FLAGS: [[&str; 2]; 2] = [["--agent", "claude"], ["--agent-command", "acp-agent"]];

/// Adds the scripted agents to the `PATH` of `env`. Each runs this program, with only the test below.
pub(crate) fn install_scripted_agents(env: &mut TestEnv) {
    let directory = env.ensure_directory("agents");
    sluice_fakes::agent::install_agents(&directory, &["--exact", "host::check_starts_agent_and_exits", "--nocapture"]);
    let path = format!("{}:{}", directory.display(), env.env["PATH"]);
    env.set_env("PATH", path);
}

#[tokio::test]
async fn check_starts_agent_and_exits() {
    sluice_fakes::agent::serve_if_requested();
    let mut env = create_env();
    install_scripted_agents(&mut env);
    for ([flag, value], name) in AGENT_FLAGS.into_iter().zip(["Claude Code", "the ACP agent"]) {
        assert_eq!(env.run(&[flag, value, "--check"]).await, format!("Started {name} (mode: default)"));
    }
}

fn create_env() -> TestEnv {
    TestEnv::new(HOST_BINARY, "host")
}

fn write_file(env: &TestEnv, relative_path: &str, content: impl AsRef<[u8]>) {
    let path = env.root().join(relative_path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// Returns the terminated lines of `path`, or none if the file does not exist yet.
fn read_lines(path: &Path) -> Vec<String> {
    let text = fs::read_to_string(path).unwrap_or_default();
    text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(String::from).collect()
}

fn read_turns(env: &TestEnv) -> Vec<String> {
    read_lines(&env.root().join("project/turns"))
}

async fn wait_for_turns(env: &TestEnv, count: usize) {
    wait_until(&format!("{count} turns"), async || read_turns(env).len() >= count).await;
}

fn unblock_turns(env: &TestEnv) {
    write_file(env, "project/go", "");
}

fn parse_pid(text: &str) -> Pid {
    Pid::from_raw(text.trim().parse().unwrap()).unwrap()
}

fn is_running(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).is_ok_and(|stat| !stat.contains(") Z "))
}

async fn wait_for_process_exit(pid: Pid) {
    wait_until("a process to exit", async || !is_running(pid)).await;
}

/// Returns the scripted agents of `env` that are running. The check of `HOME` excludes a process that reuses a PID.
fn list_live_agents(env: &TestEnv) -> Vec<Pid> {
    let variable = format!("HOME={}\0", env.env["HOME"]);
    let is_agent =
        |pid: &&String| fs::read_to_string(format!("/proc/{pid}/environ")).is_ok_and(|text| text.contains(&variable));
    read_lines(&env.root().join("home/agent-pids")).iter().filter(is_agent).map(|pid| parse_pid(pid)).collect()
}

fn make_event(content: &str, meta: Value) -> Value {
    json!({ "jsonrpc": "2.0", "method": "notifications/claude/channel", "params": { "content": content, "meta": meta } })
}

fn make_message(chat_id: &str, content: &str) -> Value {
    make_event(content, json!({ "chat_id": chat_id }))
}

fn make_ping(id: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "method": "ping" })
}

/// The directory of files that controls one instance of `server.sh`.
struct ScriptedServer(PathBuf);

impl ScriptedServer {
    fn new(env: &TestEnv, name: &str, frames: impl IntoIterator<Item = impl ToString>) -> Self {
        let server = Self(env.ensure_directory(name));
        server.write_file("frames", frames.into_iter().map(|frame| frame.to_string() + "\n").collect::<String>());
        server.set_capabilities(json!({ "experimental": { "claude/channel": {} }, "tools": {} }));
        server
    }

    /// Also defines the server as `deploys` in the user's settings.
    fn register(env: &TestEnv, frames: impl IntoIterator<Item = impl ToString>) -> Self {
        let server = Self::new(env, "deploys", frames);
        write_file(env, USER, json!({ "mcpServers": { "deploys": server.get_definition() } }).to_string());
        server
    }

    fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.join(name), content).unwrap();
    }

    fn set_capabilities(&self, capabilities: Value) {
        let response = json!({ "jsonrpc": "2.0", "id": 1, "result": { "capabilities": capabilities } });
        self.write_file("initialize_response", format!("{response}\n"));
    }

    fn set_instructions(&self, instructions: &str) {
        let mut response: Value = read_lines(&self.0.join("initialize_response"))[0].parse().unwrap();
        response["result"]["instructions"] = instructions.into();
        self.write_file("initialize_response", format!("{response}\n"));
    }

    fn get_definition(&self) -> Value {
        json!({ "command": "sh", "args": [concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host/server.sh"), self.0] })
    }

    /// Returns the PID and the value of `SLUICE_CHANNEL` of each started process.
    fn list_starts(&self) -> Vec<(Pid, String)> {
        let lines = read_lines(&self.0.join("starts"));
        lines
            .iter()
            .filter_map(|line| line.split_once(' '))
            .map(|(pid, value)| (parse_pid(pid), value.into()))
            .collect()
    }

    /// Returns `CHAT: TEXT` for each reply, `TOOL ARGUMENTS` for any other call, `permission TOOL INPUT` for a
    /// permission request, and `pong ID` for a ping response.
    fn list_received_frames(&self) -> Vec<String> {
        let summarize_frame = |line: &String| {
            let frame: Value = serde_json::from_str(line).unwrap();
            let get_argument = |name: &str| frame["params"]["arguments"][name].as_str().unwrap();
            match frame["params"]["name"].as_str() {
                Some("reply") => format!("{}: {}", get_argument("chat_id"), get_argument("text")),
                Some(tool) => format!("{tool} {}", frame["params"]["arguments"]),
                None if let Some(tool) = frame["params"]["tool_name"].as_str() => {
                    format!("permission {tool} {}", frame["params"]["input_preview"].as_str().unwrap())
                }
                None => format!("pong {}", frame["id"].as_str().unwrap()),
            }
        };
        read_lines(&self.0.join("received")).iter().map(summarize_frame).collect()
    }

    async fn wait_for_frames(&self, count: usize) -> Vec<String> {
        let get_frames = async || Some(self.list_received_frames()).filter(|frames| frames.len() >= count);
        wait_for_value(&format!("{count} frames"), get_frames).await
    }
}

/// A running host. Its stdout and stderr are appended to one file.
pub(crate) struct Host {
    pub(crate) child: Child,
    log_path: PathBuf,
}

impl Host {
    pub(crate) fn start(env: &TestEnv, args: &[&str]) -> Self {
        Self::start_in(env, "project", args)
    }

    pub(crate) fn start_in(env: &TestEnv, project: &str, args: &[&str]) -> Self {
        let log_path = env.ensure_directory("logs").join(fastrand::u64(..).to_string());
        let open_log = || File::options().create(true).append(true).open(&log_path).unwrap();
        let mut command = env.build_command_for(HOST_BINARY.as_ref());
        command.current_dir(env.ensure_directory(project));
        command.args(args).env_remove("SLUICE_LOG").stdin(Stdio::piped()).stdout(open_log()).stderr(open_log());
        Self { child: command.spawn().unwrap(), log_path }
    }

    /// Uses `deploys` as the channel and `command` as the agent.
    fn start_with_exec(env: &TestEnv, command: &str) -> Self {
        Self::start(env, &["--channels", "deploys", "--exec", command])
    }

    pub(crate) fn read_transcript(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log_path).unwrap()).into_owned()
    }

    /// Returns the transcript once it contains `expected`.
    pub(crate) async fn wait_for_output(&self, expected: &str) -> String {
        let get_transcript = async || Some(self.read_transcript()).filter(|text| text.contains(expected));
        wait_for_value(&format!("the host to print {expected:?}"), get_transcript).await
    }

    async fn type_line(&mut self, line: &str) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    pub(crate) fn send_signal(&self, signal: Signal) {
        kill_process(parse_pid(&self.child.id().unwrap().to_string()), signal).unwrap();
    }

    /// Returns the complete transcript.
    pub(crate) async fn stop(self) -> String {
        self.send_signal(Signal::TERM);
        self.wait_for_exit().await
    }

    pub(crate) async fn wait_for_exit(mut self) -> String {
        assert!(run_with_timeout("the host to exit", self.child.wait()).await.unwrap().success());
        self.read_transcript()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let transcript = self.read_transcript();
            let start_index = transcript.floor_char_boundary(transcript.len().saturating_sub(4000));
            eprintln!("end of the transcript:\n{}", &transcript[start_index..]);
        }
    }
}
