//! Benchmarks the binaries through their public interfaces, and peer implementations in the same run.
//!
//! Memory, CPU time and wake-ups are read from `/proc`, so those figures need Linux.

mod chat;
#[cfg(target_os = "linux")]
mod claude;
mod host;
mod input;
mod process;
mod table;
mod target;
mod web;
mod webhook;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use sluice_fakes::discord::Discord;
use sluice_fakes::slack::Slack;
use sluice_fakes::telegram::Telegram;

use crate::cargo::{self, Binaries};
use target::{Peer, Target};

const SUITES: [&str; 7] = ["webhook", "telegram", "discord", "slack", "web", "host", "claude"];

#[derive(clap::Args)]
pub struct Options {
    /// The suites to run. `claude` runs the host with Claude Code and a mock model, as `e2e` does [default: all]
    #[arg(value_parser = SUITES)]
    suites: Vec<String>,
    /// A program to compare with, as in `webhook:Reference=bun webhook.ts`. docs/performance.md lists the kinds
    #[arg(long, value_name = "KIND:NAME=COMMAND", value_parser = Peer::parse)]
    peer: Vec<Peer>,
    /// The method and path of the requests to an `http` peer
    #[arg(long, value_name = "METHOD PATH", default_value = "POST /")]
    http_request: String,
    /// Measure the binaries in this directory, such as an archive's `bin`, instead of a build with the `dist` profile
    #[arg(long, value_name = "DIRECTORY")]
    binaries: Option<PathBuf>,
    /// Where Claude Code is installed [default: `e2e-programs` in Cargo's target directory]
    #[arg(long, value_name = "DIRECTORY", env = "SLUICE_E2E_PROGRAMS")]
    programs: Option<PathBuf>,
    /// Run only `start`, `idle`, `arrival`, `intake`, `sustained`, `backlog`, `alerts`, `tools`, `turns` or `outbox`,
    /// or the loads with a prefix, as in `intake signed, 200 B`. May be repeated
    #[arg(long, value_name = "MEASUREMENT")]
    only: Vec<String>,
    /// Internal: run the `claude` suite in this sandbox directory, inside the namespaces
    #[arg(long, hide = true)]
    sandbox: Option<PathBuf>,
}

struct Bench {
    options: Options,
    binaries: Binaries,
    /// The parent of the state directories. The system's temporary directory may be a tmpfs, where a sync has no cost.
    target_directory: PathBuf,
}

impl Bench {
    fn is_selected(&self, measurement: &str) -> bool {
        self.options.only.is_empty() || self.options.only.iter().any(|prefix| measurement.starts_with(prefix))
    }

    fn get_sluice(&self, channel: &'static str) -> Result<Target> {
        Ok(Target::for_sluice(channel, self.binaries.get_path(channel)?, &self.target_directory))
    }

    fn list_peers(&self, kind: &str) -> impl Iterator<Item = &Peer> {
        self.options.peer.iter().filter(move |peer| peer.kind == kind)
    }

    /// Sluice is the first target.
    fn list_targets(&self, channel: &'static str) -> Result<Vec<Target>> {
        let sluice = self.get_sluice(channel)?;
        let peers: Vec<_> = self.list_peers(channel).map(|peer| sluice.to_peer(peer)).collect();
        Ok(std::iter::once(sluice).chain(peers).collect())
    }

    async fn run_suite(&self, suite: &str) -> Result<()> {
        let table = match suite {
            "webhook" => webhook::run_suite(self).await,
            "telegram" => chat::run_suite::<Telegram>(self).await,
            "discord" => chat::run_suite::<Discord>(self).await,
            "slack" => chat::run_suite::<Slack>(self).await,
            "web" => web::run_suite(self).await,
            "host" => host::run_suite(self).await,
            #[cfg(target_os = "linux")]
            "claude" => return claude::run_in_sandbox(self).await,
            _ => anyhow::bail!("this suite needs Linux"),
        };
        table?.report(suite)
    }
}

pub async fn run(options: Options) -> Result<()> {
    #[cfg(target_os = "linux")]
    if let Some(directory) = &options.sandbox {
        return claude::run_suite(directory, &options.peer).await?.report("claude");
    }
    if cfg!(debug_assertions) {
        // An unoptimized load generator would be the bottleneck.
        return cargo::rerun_optimized();
    }
    let binaries = match &options.binaries {
        Some(directory) => Binaries::from_directory(directory)?,
        None => Binaries::build("dist", &cargo::FEATURES)?,
    };
    let bench = Bench { options, binaries, target_directory: cargo::get_target_directory()? };
    std::fs::create_dir_all(&bench.target_directory)?;
    let mut failed_suites = Vec::new();
    for suite in SUITES {
        if (bench.options.suites.is_empty() || bench.options.suites.iter().any(|name| name == suite))
            && let Err(error) = bench.run_suite(suite).await
        {
            eprintln!("error: {suite}: {error:#}");
            failed_suites.push(suite);
        }
    }
    ensure!(failed_suites.is_empty(), "these suites had failures: {}", failed_suites.join(", "));
    Ok(())
}
