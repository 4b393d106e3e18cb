//! What the tests share: 16-bit numbers as their bits, and tables of their own.

use half::{bf16, f16};
use tiletune::Catalog;
use tiletune::native::Dtype;
use tiletune_examples::Gpu;

pub fn narrow(dtype: Dtype, values: &[f32]) -> Vec<u16> {
    let one =
        |&value| if dtype == Dtype::F16 { f16::from_f32(value).to_bits() } else { bf16::from_f32(value).to_bits() };
    values.iter().map(one).collect()
}

pub fn widen(dtype: Dtype, values: &[u16]) -> Vec<f32> {
    let one = |&bits| if dtype == Dtype::F16 { f16::from_bits(bits).to_f32() } else { bf16::from_bits(bits).to_f32() };
    values.iter().map(one).collect()
}

pub fn bytes(bits: &[u16]) -> Vec<u8> {
    bits.iter().flat_map(|bits| bits.to_le_bytes()).collect()
}

/// A table with one tile for every batch size: its tokens, its weight rows, and whether it is swapped.
pub fn one_tile(gpu: &Gpu, name: &str, (block_m, block_n, swap): (u32, u32, bool)) -> anyhow::Result<Catalog> {
    let limits = gpu.runtime.gpu();
    let path = if limits.compute_capability == (9, 0) { "wgmma" } else { "mma" };
    let table = format!(
        r#"{{"format_version": 1, "1": {{"path": "{path}", "block_m": {block_m}, "block_n": {block_n}, "swap": {swap},
        "cluster": "alone", "blocks_per_sm": 1, "async_store": false, "group_m": 8}}}}"#
    );
    Ok(Catalog::new().with_file(&format!("tiletune-{name},device={}.json", limits.name.replace(' ', "_")), table)?)
}
