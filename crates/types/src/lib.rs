//! Code that both the channel servers and the host need. It performs no I/O and depends on no other Sluice crate.

pub mod escape;
pub mod event;
pub mod extension;
pub mod json;
pub mod jsonrpc;
pub mod summary;
pub mod text;

/// A fixed seed makes property tests run the same cases every time.
#[cfg(test)]
fn create_proptest_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
