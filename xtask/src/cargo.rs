//! Cargo invocations on this workspace. All paths come from Cargo's output, never from an assumed directory layout.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Each feature enables the binary `sluice-FEATURE`.
pub const FEATURES: [&str; 6] = ["webhook", "telegram", "discord", "slack", "web", "host"];

/// Prefers the run-time value that `cargo run` sets, which is correct even if checkouts share a target directory.
pub fn get_workspace_root() -> PathBuf {
    let xtask = std::env::var_os("CARGO_MANIFEST_DIR").map_or(env!("CARGO_MANIFEST_DIR").into(), PathBuf::from);
    xtask.parent().map(Path::to_owned).unwrap_or_default()
}

fn build_command() -> Command {
    build_workspace_command(std::env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// Returns a command for `program`, which is Cargo or runs it, in the workspace's root.
pub fn build_workspace_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(get_workspace_root());
    // These variables describe xtask. Build scripts that track them would rerun, and their dependents be rebuilt.
    let describes_xtask = |key: &str| key.starts_with("CARGO_PKG_") || key.starts_with("CARGO_MANIFEST_");
    for (key, _) in std::env::vars_os().filter(|(key, _)| key.to_str().is_some_and(describes_xtask)) {
        command.env_remove(key);
    }
    command
}

/// `arguments` are separated by spaces.
pub fn run(arguments: &str) -> Result<()> {
    run_with_env(arguments, &[])
}

pub fn run_with_env(arguments: &str, env: &[(&str, String)]) -> Result<()> {
    eprintln!("$ cargo {arguments}");
    let status = build_command().envs(env.iter().cloned()).args(arguments.split(' ')).status();
    ensure!(status.context("failed to run cargo")?.success(), "`cargo {arguments}` failed");
    Ok(())
}

/// Returns the standard output of `command`, which must succeed.
pub fn read_output(command: &mut Command) -> Result<Vec<u8>> {
    let words: Vec<_> = std::iter::once(command.get_program()).chain(command.get_args()).collect();
    let command_line = words.join(OsStr::new(" "));
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("failed to run `{}`", command_line.display()))?;
    ensure!(output.status.success(), "`{}` failed", command_line.display());
    Ok(output.stdout)
}

fn read_cargo_output(arguments: &str) -> Result<Vec<u8>> {
    read_output(build_command().args(arguments.split(' ')))
}

/// Returns the output of `cargo metadata OPTIONS`.
pub fn read_metadata(options: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&read_cargo_output(&format!("metadata --locked --format-version 1 {options}"))?)?)
}

pub fn get_target_directory() -> Result<PathBuf> {
    let metadata = read_metadata("--no-deps")?;
    metadata["target_directory"].as_str().map(PathBuf::from).context("`cargo metadata` returned no target_directory")
}

/// Runs the current task again from an optimized build of xtask.
pub fn rerun_optimized() -> Result<()> {
    let status = build_command()
        .args(["run", "--profile", "harness", "--package", "xtask", "--example", "xtask", "--"])
        .args(std::env::args_os().skip(1))
        .status()?;
    ensure!(status.success(), "the task failed ({status})");
    Ok(())
}

pub fn format_binary_name(feature: &str) -> String {
    format!("sluice-{feature}{}", std::env::consts::EXE_SUFFIX)
}

/// The paths of the Sluice binaries, by file name.
pub struct Binaries(BTreeMap<String, PathBuf>);

impl Binaries {
    pub fn build(profile: &str, features: &[&str]) -> Result<Self> {
        Self::run_build(&format!("--profile {profile} --no-default-features --features {}", features.join(",")))
    }

    /// Builds the same debug binaries as `cargo test --workspace`. Selecting a test target enables the features of
    /// the dev-dependencies, so nothing is rebuilt after the tests.
    pub fn build_for_tests() -> Result<Self> {
        Self::run_build("--workspace --bins --test binaries")
    }

    fn run_build(options: &str) -> Result<Self> {
        let output = read_cargo_output(&format!("build --locked --message-format=json-render-diagnostics {options}"))?;
        let messages = serde_json::Deserializer::from_slice(&output).into_iter::<Value>().flatten();
        Ok(Self::from_paths(messages.filter_map(|message| message["executable"].as_str().map(PathBuf::from))))
    }

    pub fn from_directory(directory: &Path) -> Result<Self> {
        let entries = directory.canonicalize().and_then(std::fs::read_dir);
        let entries = entries.with_context(|| format!("failed to read directory {}", directory.display()))?;
        Ok(Self::from_paths(entries.flatten().map(|entry| entry.path())))
    }

    fn from_paths(paths: impl Iterator<Item = PathBuf>) -> Self {
        Self(paths.filter_map(|path| Some((path.file_name()?.to_str()?.to_owned(), path))).collect())
    }

    pub fn get_path(&self, feature: &str) -> Result<&Path> {
        let name = format_binary_name(feature);
        self.0.get(&name).map(PathBuf::as_path).with_context(|| format!("binary {name} not found"))
    }
}
