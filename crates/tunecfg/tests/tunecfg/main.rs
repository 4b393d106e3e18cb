//! The crate's integration tests, in one binary.

mod bad_input;
mod formats;
mod names;
mod shipped;
mod tables;
mod update;

use proptest::test_runner::{Config, RngSeed};
use tiletune_tunecfg::Entry;

const H100: &str = "NVIDIA H100 80GB HBM3";

fn tile(size: u32) -> Entry {
    Entry::new().with("BLOCK_SIZE_M", size)
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
