//! Property tests run the same cases each time. `PROPTEST_CASES` sets the case count.

use proptest::test_runner::{Config, RngSeed};

pub fn make_seeded_config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
