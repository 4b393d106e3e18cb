//! The native kernels beside the engines' tuned ones and PyTorch's vendor libraries.
//!
//! `cargo bench --features cuda --bench native -- --engines DIR`. Both sides' tables come from `configs/`. At each batch
//! size the sides take turns, one sample each, and every sample is timed as the tuner times one.

mod dense;
mod lora;
mod moe;
mod race;
mod torch;

use std::path::PathBuf;

use clap::Parser;

use race::Track;

type Family = fn(&mut Track) -> anyhow::Result<()>;

const FAMILIES: &[(&str, Family)] =
    &[("w8a8-block", dense::w8a8), ("mot", dense::mot), ("fused-moe", moe::moe), ("lora-csgmv", lora::lora)];

#[derive(Parser)]
struct Options {
    /// Which families [default: all]
    families: Vec<String>,
    /// A folder of the engines' unpacked wheels, each under its name and version
    #[arg(long, env = "TILETUNE_TEST_ENGINES")]
    engines: PathBuf,
    /// The interpreter that has Triton and PyTorch
    #[arg(long, env = "TILETUNE_TEST_PYTHON", default_value = "python3")]
    python: PathBuf,
    /// Save folders with the tuned tables; later ones count first
    #[arg(long, default_value = "configs")]
    tables: Vec<PathBuf>,
    /// The folder of SGLang's two save folders for LoRA, `prefill` and `decode`
    #[arg(long, default_value = "testdata/sglang-lora")]
    sglang_lora_tables: PathBuf,
    /// Samples of each side at each batch size
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let mut track = Track::open(&options)?;
    let wanted = |name: &str| options.families.is_empty() || options.families.iter().any(|family| family == name);
    FAMILIES.iter().filter(|(name, _)| wanted(name)).try_for_each(|(_, family)| family(&mut track))
}
