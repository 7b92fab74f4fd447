//! End-to-end tests of the Sluice binaries with real third-party programs and a mock model.
//!
//! This process installs the programs and creates one sandbox directory per scenario. It then runs itself again for
//! each scenario, in new user, network and PID namespaces: loopback is the only interface, every port is free, and
//! all child processes end with the scenario.

pub mod agents;
mod assertions;
mod chat_bot;
pub mod mock_model;
pub mod programs;
pub mod sandbox;
mod scenario;
mod scenarios;
mod terminal;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::process::Command;

use crate::cargo::{self, Binaries};
use programs::Installer;
use sandbox::Sandbox;
use scenario::Scenario;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the scenarios whose names contain this text. May be repeated
    #[arg(long, value_name = "SCENARIO")]
    only: Vec<String>,
    /// Print the scenario names and exit
    #[arg(long)]
    list: bool,
    /// Test the binaries in this directory, such as an archive's `bin`, instead of a debug build
    #[arg(long, value_name = "DIRECTORY")]
    binaries: Option<PathBuf>,
    /// Where third-party programs are installed [default: `e2e-programs` in Cargo's target directory]
    #[arg(long, value_name = "DIRECTORY", env = "SLUICE_E2E_PROGRAMS")]
    programs: Option<PathBuf>,
    /// Use another version of a pinned npm package, as in `claude-code=2.1.358`. May be repeated
    #[arg(long, value_name = "PROGRAM=VERSION", value_parser = programs::parse_version_override)]
    program_version: Vec<(String, String)>,
    /// Internal: run the scenario that `--only` names in this sandbox directory, inside the namespaces
    #[arg(long, hide = true, requires = "only")]
    sandbox: Option<PathBuf>,
}

pub async fn run(options: Options) -> Result<()> {
    let mut scenarios = scenarios::list_scenarios();
    if let Some(directory) = options.sandbox {
        let scenario = scenarios.into_iter().find(|scenario| options.only.contains(&scenario.name));
        return scenario.context("unknown scenario")?.run(Sandbox::enter(directory).await?).await;
    }
    for filter in &options.only {
        let has_match = scenarios.iter().any(|scenario| scenario.name.contains(filter));
        ensure!(has_match, "no scenario name contains {filter:?}; see --list");
    }
    scenarios.retain(|scenario| options.only.is_empty() || options.only.iter().any(|it| scenario.name.contains(it)));
    if options.list {
        scenarios.iter().for_each(|scenario| println!("{}", scenario.name));
        return Ok(());
    }

    let binaries = match &options.binaries {
        Some(directory) => Binaries::from_directory(directory)?,
        None => Binaries::build_for_tests()?,
    };
    let install_directory = match options.programs {
        Some(directory) => directory,
        None => cargo::get_target_directory()?.join("e2e-programs"),
    };
    let programs = scenarios.iter().flat_map(|scenario| scenario.programs);
    let installer = Installer::new(&install_directory, options.program_version, programs)?;
    let mut failure_count = 0;
    for scenario in &scenarios {
        let directory = TempDir::with_prefix("sluice-e2e-")?;
        sandbox::create_directory(directory.path(), &binaries, &installer.install_all(scenario.programs).await?)?;
        let start = Instant::now();
        let has_passed = run_in_namespaces(scenario, directory.path()).await?;
        let label = if has_passed { "ok" } else { "FAILED" };
        println!("{label:<7} {} ({:.0} s)", scenario.name, start.elapsed().as_secs_f64());
        if !has_passed {
            failure_count += 1;
            sandbox::print_logs(directory.path())?;
            println!("The sandbox directory is kept: {}", directory.keep().display());
        }
    }
    println!("{} passed, {failure_count} failed", scenarios.len() - failure_count);
    ensure!(failure_count == 0, "{failure_count} of {} scenarios failed", scenarios.len());
    Ok(())
}

/// Returns whether `scenario` passed.
async fn run_in_namespaces(scenario: &Scenario, sandbox_directory: &Path) -> Result<bool> {
    let mut command = build_namespace_command()?;
    command.args(["e2e", "--only", &scenario.name, "--sandbox"]).arg(sandbox_directory);
    Ok(command.status().await.context("failed to run unshare")?.success())
}

/// Builds a command that runs this program in new namespaces. The caller adds its arguments.
pub fn build_namespace_command() -> Result<Command> {
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]);
    command.arg(std::env::current_exe()?).env("RUST_LIB_BACKTRACE", "0").kill_on_drop(true);
    Ok(command)
}
