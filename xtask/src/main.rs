//! `cargo xtask`: development tasks.

mod bench;
mod cargo;
mod ci;
mod demo;
mod dist;
#[cfg(target_os = "linux")]
mod e2e;
mod http;
mod layers;
mod soak;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the host with the web chat, the webhook and a scripted agent. Needs no account
    Demo(demo::Options),
    /// Check formatting, module layers, lints and each feature in isolation, then run the tests
    Ci,
    /// Check that modules form no import cycle and import only lower layers
    Layers,
    /// Benchmark the optimized binaries and any given peers
    Bench(bench::Options),
    /// Run the full-length fault injection test on every platform
    Soak(soak::Options),
    /// Test the binaries with real third-party programs, offline and with a mock model
    #[cfg(target_os = "linux")]
    E2e(e2e::Options),
    /// Build the release archive and wheel for the host platform, in `archives` under Cargo's target directory
    Dist(dist::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // The demo and the benchmark start this program again as their agent.
    sluice_fakes::agent::serve_if_requested();
    match Task::parse() {
        Task::Demo(options) => demo::run(options).await,
        Task::Ci => ci::run(),
        Task::Layers => layers::run(),
        Task::Bench(options) => bench::run(options).await,
        Task::Soak(options) => soak::run(&options),
        #[cfg(target_os = "linux")]
        Task::E2e(options) => e2e::run(options).await,
        Task::Dist(options) => dist::run(&options),
    }
}
