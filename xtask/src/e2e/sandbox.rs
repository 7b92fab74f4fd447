//! A scenario's environment: an empty home and project directory, a minimal `PATH`, and a mock model.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tokio::process::Command;

use super::assertions::{run_with_timeout, wait_for_text};
use super::mock_model::MockModel;
use super::programs::read_output;
use crate::cargo::{Binaries, FEATURES};

const LOG_TAIL_LINE_COUNT: usize = 50;
const MAX_LOG_LINE_LENGTH: usize = 400;

/// Fills the empty directory `root`, with the Sluice `binaries` and the third-party `executables` in `bin`.
pub fn create_directory(root: &Path, binaries: &Binaries, executables: &[PathBuf]) -> Result<()> {
    for name in ["bin", "home", "logs", "project", "tmp"] {
        fs::create_dir(root.join(name))?;
    }
    for executable in executables {
        symlink(executable, root.join("bin").join(executable.file_name().unwrap_or_default()))?;
    }
    let log = quote_path(&root.join("logs/server.log"))?;
    for feature in FEATURES {
        // When started as an MCP server, the binary logs its frames. `exec` keeps the host as its parent process.
        let program = quote_path(binaries.get_path(feature)?)?;
        let serve =
            format!(r#"case "$1" in "" | --enable-reply) exec {program} "$@" --debug-protocol 2>>{log} ;; esac"#);
        let launcher = root.join(format!("bin/sluice-{feature}"));
        fs::write(&launcher, format!("#!/bin/sh\n{serve}\nexec {program} \"$@\"\n"))?;
        fs::set_permissions(launcher, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Prints the end of each file in the `logs` directory of `root`.
pub fn print_logs(root: &Path) -> Result<()> {
    for entry in fs::read_dir(root.join("logs"))? {
        let path = entry?.path();
        let log = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
        println!("--- {}", path.display());
        for line in log.lines().skip(log.lines().count().saturating_sub(LOG_TAIL_LINE_COUNT)) {
            println!("{line:.MAX_LOG_LINE_LENGTH$}");
        }
    }
    Ok(())
}

/// Quotes `path` as one shell word.
pub fn quote_path(path: &Path) -> Result<String> {
    let text = path.to_str().with_context(|| format!("path {} is not UTF-8", path.display()))?;
    Ok(shlex::try_quote(text)?.into_owned())
}

pub struct Sandbox {
    pub model: MockModel,
    env: BTreeMap<&'static str, String>,
    root: PathBuf,
}

impl Sandbox {
    /// Starts the mock model for a `root` that [`create_directory`] filled. Fails outside a new network namespace.
    pub async fn enter(root: PathBuf) -> Result<Self> {
        enable_loopback_only().await?;
        let root = root.canonicalize()?;
        let format_path = |name: &str| root.join(name).display().to_string();
        let env = BTreeMap::from([
            ("HOME", format_path("home")),
            ("TMPDIR", format_path("tmp")),
            ("TMUX_TMPDIR", format_path("tmp")),
            ("PATH", format!("{}:/usr/bin:/bin", format_path("bin"))),
            ("LANG", "C.UTF-8".into()),
        ]);
        Ok(Self { model: MockModel::start().await?, env, root })
    }

    /// Sets a variable for all later commands.
    pub fn set_env(&mut self, name: &'static str, value: impl Into<String>) {
        self.env.insert(name, value.into());
    }

    pub fn get_path(&self, relative_path: &str) -> PathBuf {
        self.root.join(relative_path)
    }

    /// Creates missing parent directories. Returns the absolute path.
    pub fn write_file(&self, relative_path: &str, contents: impl ToString) -> Result<String> {
        let path = self.get_path(relative_path);
        fs::create_dir_all(path.parent().unwrap_or(&self.root))?;
        fs::write(&path, contents.to_string()).with_context(|| format!("failed to write {}", path.display()))?;
        Ok(path.display().to_string())
    }

    /// Reads `logs/NAME.log`. The log `server` has the stderr and the frames of the Sluice MCP servers.
    pub fn read_log(&self, name: &str) -> Result<String> {
        let path = self.get_path(&format!("logs/{name}.log"));
        fs::read_to_string(&path).with_context(|| format!("failed to read {}", path.display()))
    }

    /// The command runs in the project directory, with only the sandbox's variables.
    pub fn build_command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(&self.env).current_dir(self.get_path("project"));
        command.stdin(Stdio::null());
        command
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub async fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let mut command = self.build_command(program, arguments);
        run_with_timeout(&format!("{program} {arguments:?} to exit"), read_output(&mut command)).await?
    }

    /// Starts a process that runs until it is killed or the scenario ends, with its output in `logs/PROGRAM.log`.
    pub fn spawn(&self, program: &str, arguments: &[&str]) -> Result<tokio::process::Child> {
        let log = File::options().create(true).append(true).open(self.get_path(&format!("logs/{program}.log")))?;
        let mut command = self.build_command(program, arguments);
        command.stdout(log.try_clone()?).stderr(log).spawn().with_context(|| format!("failed to start {program}"))
    }

    /// Waits until the output of `sluice-CHANNEL status` contains `expected`, and returns that output.
    pub async fn wait_for_status(&self, channel: &str, expected: &str) -> Result<String> {
        wait_for_text(expected, async || self.run(&format!("sluice-{channel}"), &["status"]).await).await
    }
}

async fn enable_loopback_only() -> Result<()> {
    let output = read_output(Command::new("ip").args(["-json", "link", "show", "up"])).await?;
    let links: Vec<Value> = serde_json::from_str(&output)?;
    if let Some(name) = links.iter().filter_map(|link| link["ifname"].as_str()).find(|&name| name != "lo") {
        bail!("network interface {name} is up; third-party programs run only in a loopback-only namespace");
    }
    read_output(Command::new("ip").args(["link", "set", "lo", "up"])).await.map(drop)
}
