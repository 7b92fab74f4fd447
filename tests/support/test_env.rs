//! An isolated environment for one binary: a temporary state directory and no inherited variables.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::Value;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::wait::{run_with_timeout, wait_for_value, wait_until};

pub struct TestEnv {
    pub binary: PathBuf,
    pub state_directory: PathBuf,
    pub env: BTreeMap<String, String>,
    /// Flags passed to every session and listener.
    pub flags: Vec<String>,
    root: TempDir,
}

/// The exit code and output of a finished command.
pub struct CommandOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl TestEnv {
    pub fn new(binary: &str, platform: &str) -> Self {
        let root = TempDir::with_prefix("sluice-test-").unwrap();
        let state_directory = root.path().join("state");
        fs::create_dir(root.path().join("tmp")).unwrap();
        let variable = format!("{}_STATE_DIR", platform.to_uppercase());
        let env = [
            (&*variable, state_directory.clone()),
            ("HOME", root.path().join("home")),
            ("TMPDIR", root.path().join("tmp")),
        ];
        let mut env = BTreeMap::from(env.map(|(key, path)| (key.to_owned(), path.display().to_string())));
        env.extend([("PATH", "/usr/bin:/bin"), ("SLUICE_LOG", "trace")].map(|(key, value)| (key.into(), value.into())));
        Self { binary: binary.into(), state_directory, env, flags: Vec::new(), root }
    }

    pub fn set_env(&mut self, key: &str, value: impl ToString) {
        self.env.insert(key.into(), value.to_string());
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// Creates the directory `name` under the root if it is missing, and returns its canonical path.
    pub fn ensure_directory(&self, name: &str) -> PathBuf {
        let path = self.root().join(name);
        fs::create_dir_all(&path).unwrap();
        path.canonicalize().unwrap()
    }

    /// Atomically replaces the file `name` in the state directory.
    pub fn write_state_file(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(&self.state_directory).unwrap();
        let temporary_path = self.root().join("staged");
        fs::write(&temporary_path, content).unwrap();
        fs::rename(temporary_path, self.state_directory.join(name)).unwrap();
    }

    pub fn read_state_file(&self, name: &str) -> String {
        fs::read_to_string(self.state_directory.join(name)).unwrap()
    }

    /// Concatenates all files in the state directory. Opening the database files here is safe, because this process
    /// holds no lock on them.
    pub fn read_all_state(&self) -> String {
        self.list_state_files()
            .iter()
            .filter_map(|path| fs::read(path).ok())
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
            .collect()
    }

    /// Lists the state directory recursively, including itself.
    pub fn list_state_files(&self) -> Vec<PathBuf> {
        let mut paths = vec![self.state_directory.clone()];
        let mut index = 0;
        while let Some(path) = paths.get(index).cloned() {
            paths.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
            index += 1;
        }
        paths
    }

    pub fn build_command_for(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.env).current_dir(self.ensure_directory("project")).kill_on_drop(true);
        command
    }

    pub fn build_command(&self) -> Command {
        self.build_command_for(&self.binary)
    }

    pub async fn try_run(&self, args: &[&str]) -> CommandOutput {
        self.run_with_input(args, "").await
    }

    pub async fn run_with_input(&self, args: &[&str], input: impl AsRef<[u8]>) -> CommandOutput {
        let mut child = self
            .build_command()
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let _ = child.stdin.take().unwrap().write_all(input.as_ref()).await;
        let output = run_with_timeout("the command to exit", child.wait_with_output()).await.unwrap();
        let decode = |bytes| String::from_utf8(bytes).unwrap();
        CommandOutput { code: output.status.code(), stdout: decode(output.stdout), stderr: decode(output.stderr) }
    }

    /// Asserts that the command succeeds, and returns its stdout.
    pub async fn run(&self, args: &[&str]) -> String {
        let output = self.try_run(args).await;
        assert_eq!(output.code, Some(0), "{args:?} failed: {}", output.stderr);
        output.stdout.trim_end().to_owned()
    }

    pub async fn get_status(&self) -> Value {
        serde_json::from_str(&self.run(&["status", "--json"]).await).unwrap()
    }

    /// The events and rejections in the log.
    pub async fn get_log(&self) -> Vec<Value> {
        let mut entries: Vec<Value> = serde_json::from_str(&self.run(&["log", "--json", "-n", "1000"]).await).unwrap();
        entries.retain(|entry| entry["kind"] == "event" || entry["kind"] == "rejection");
        entries
    }

    /// Waits until the output of `status` contains `expected`, and returns that output.
    pub async fn wait_for_status(&self, expected: &str) -> String {
        self.wait_for_output(&["status"], expected).await
    }

    pub async fn wait_for_log(&self, expected: &str) -> String {
        self.wait_for_output(&["log", "-n", "1000"], expected).await
    }

    async fn wait_for_output(&self, args: &[&str], expected: &str) -> String {
        wait_for_value(&format!("{args:?} to print {expected:?}"), async || {
            Some(self.run(args).await).filter(|text| text.contains(expected))
        })
        .await
    }

    /// Waits until the store has recorded the delivery of every event.
    pub async fn wait_until_queue_empty(&self) {
        let is_empty = |status: Value| status["queues"].as_array().unwrap().iter().all(|queue| queue["waiting"] == 0);
        wait_until("the queues to be empty", async || is_empty(self.get_status().await)).await;
    }
}
