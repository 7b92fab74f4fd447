//! Formatting, module layers, lints, feature checks and tests.

use anyhow::Result;

use crate::{cargo, layers};

pub fn run() -> Result<()> {
    cargo::run("fmt --all --check")?;
    layers::run()?;
    cargo::run("clippy --locked --workspace --all-targets -- --deny warnings")?;
    // A workspace build unifies features, which hides a feature that a crate fails to enable.
    for feature in cargo::FEATURES {
        cargo::run(&format!("check --locked --no-default-features --features {feature}"))?;
    }
    cargo::run("test --workspace")
}
