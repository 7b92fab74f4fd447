//! Runs the fault injection tests, the files `soak.rs` under `tests/`, at full length.

use anyhow::Result;

use crate::cargo;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// Minimum number of messages per platform
    #[arg(long, default_value_t = 10_000)]
    messages: u32,
    /// Minimum number of process kills per platform
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..))]
    kills: u32,
    /// Length of the platform outage in the outbound soak
    #[arg(long, default_value_t = 120)]
    outage_seconds: u32,
}

pub fn run(&Options { seed, messages, kills, outage_seconds }: &Options) -> Result<()> {
    let env = [
        ("SOAK_SEED", seed),
        ("SOAK_MESSAGES", messages.max(kills)),
        ("SOAK_KILLS", kills),
        ("SOAK_OUTAGE_SECONDS", outage_seconds),
    ];
    // One test thread, so that failover times are measured without other load.
    let arguments = "test --workspace --test binaries soak_loses_no_ -- --nocapture --test-threads 1";
    cargo::run_with_env(arguments, &env.map(|(name, value)| (name, value.to_string())))
}
