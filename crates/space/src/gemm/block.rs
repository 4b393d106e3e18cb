//! What one thread block of a compiled tile occupies.

use super::Gemm;
use crate::{GemmTile, GpuLimits};

/// CUDA allows 1024 threads in a block.
pub(super) const MAX_WARPS: u32 = 32;

pub(super) struct Block {
    pub spilled: f64,
}

impl Block {
    pub fn new(gemm: &Gemm, tile: &GemmTile, _gpu: &GpuLimits) -> Self {
        let accumulators = f64::from(tile.block_m) * f64::from(tile.block_n) / (32.0 * f64::from(tile.warps));
        Self { spilled: (accumulators * if gemm.block_scaled { 2.0 } else { 1.0 } - 220.0).max(0.0) }
    }
}

pub(super) fn least_shared_bytes(gemm: &Gemm, tile: &GemmTile, _gpu: &GpuLimits) -> f64 {
    let bits = f64::from(tile.block_m) * f64::from(gemm.a_bits) + f64::from(tile.block_n) * f64::from(gemm.b_bits);
    bits / 8.0 * f64::from(tile.block_k) * f64::from(tile.stages.max(2) - 1)
}
