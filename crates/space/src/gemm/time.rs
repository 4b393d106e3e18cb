//! The time of one launch.

use super::{Gemm, block::Block};
use crate::{Estimate, GemmTile, GpuLimits};

pub(super) fn estimate(gemm: &Gemm, tile: &GemmTile, block: &Block, gpu: &GpuLimits) -> Estimate {
    let blocks = f64::from(gemm.rows.div_ceil(tile.block_m)) * f64::from(gemm.n.div_ceil(tile.block_n));
    let bytes = (f64::from(tile.block_m) + f64::from(tile.block_n)) * f64::from(gemm.k) * f64::from(gemm.a_bits) / 8.0;
    let cycles = (blocks / f64::from(gpu.sm_count)).ceil() * bytes / 32.0 * (1.0 + block.spilled / 32.0);
    Estimate::new(cycles / gpu.clock_hz * 1e6)
}
