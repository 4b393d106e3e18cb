//! What one thread block of a compiled tile occupies: shared memory, registers, and so a share of a multiprocessor.

use super::Gemm;
use crate::{GemmTile, GpuLimits};

/// CUDA allows 1024 threads in a block.
pub(super) const MAX_WARPS: u32 = 32;
/// The most registers that a thread can address.
const MAX_REGISTERS: f64 = 255.0;
/// The most blocks resident on a multiprocessor.
const MAX_RESIDENT: f64 = 32.0;
/// Shared memory that the driver keeps back for each block.
const RESERVED_SHARED_BYTES: f64 = 1024.0;
/// The widest load of one thread.
const LOAD_BYTES: f64 = 16.0;
/// `wgmma` multiplies 64 rows with four warps.
const WGMMA_ROWS: u32 = 64;

/// The resources of one block, as Triton and `ptxas` are expected to allocate them.
pub(super) struct Block {
    /// Whether the product uses Hopper's asynchronous `wgmma`, which reads shared memory, and not `mma`.
    pub wgmma: bool,
    /// The operand bytes of one step along K.
    pub step_bytes: f64,
    /// The loads that each thread issues for one step.
    pub loads: f64,
    /// The sums that each thread holds.
    pub accumulators: f64,
    /// The registers that each thread needs and cannot have.
    pub spilled: f64,
    /// How many blocks a multiprocessor holds at once. Zero if not even one is expected to fit.
    pub resident: f64,
}

impl Block {
    pub fn new(gemm: &Gemm, tile: &GemmTile, gpu: &GpuLimits) -> Self {
        let tensor_rows = if gemm.swapped { tile.block_n } else { tile.block_m };
        let wgmma = matches!(gpu.compute_capability.0, 9 | 10) && tensor_rows >= WGMMA_ROWS && tile.warps >= 4;
        let threads = 32.0 * f64::from(tile.warps);
        let (a_bytes, b_bytes) = operand_bytes(gemm, tile);
        let step_bytes = a_bytes + b_bytes;
        let loads = step_bytes / LOAD_BYTES / threads;
        // The smallest `mma` tile gives each thread four sums; spare warps repeat work.
        let accumulators = (f64::from(tile.block_m) * f64::from(tile.block_n) / threads).max(4.0);

        // A loop cannot do without its sums, a 64-bit pointer for each load, and about 24 scalars. Given room, `ptxas`
        // takes about a quarter more to overlap instructions.
        let needed = 24.0 + accumulators * if gemm.block_scaled { 2.0 } else { 1.0 } + 2.0 * loads;
        let allowed = (f64::from(gpu.registers_per_sm) / threads).min(MAX_REGISTERS);
        let registers = (1.25 * needed).min(allowed);

        // `mma` copies the current step's operands to registers, which frees its buffer; `wgmma` reads it in place.
        let buffers = if steps(gemm, tile) > 1 { tile.stages.saturating_sub(u32::from(!wgmma)).max(1) } else { 1 };
        let shared_bytes = step_bytes * f64::from(buffers);
        let by_shared = f64::from(gpu.shared_bytes_per_sm) / (shared_bytes + RESERVED_SHARED_BYTES);
        let by_registers = f64::from(gpu.registers_per_sm) / (registers * threads);
        let by_threads = f64::from(gpu.threads_per_sm) / threads;
        let resident = match shared_bytes <= f64::from(gpu.shared_bytes_per_block) {
            true => by_shared.min(by_registers).min(by_threads).clamp(1.0, MAX_RESIDENT).floor(),
            false => 0.0,
        };
        Self { wgmma, step_bytes, loads, accumulators, spilled: (needed - allowed).max(0.0), resident }
    }

    /// The compile time over a typical tile's. The code is unrolled over a thread's loads and sums, and register
    /// allocation is quadratic in the latter: Triton 3.6 takes 0.5 s at 32 sums, 4.5 s at 256 and over 20 s at 512.
    pub fn build_cost(&self) -> f64 {
        (0.6 + self.loads / 40.0 + (self.accumulators / 90.0).powi(2)).max(1.0)
    }
}

/// The steps along K that one block takes.
pub(super) fn steps(gemm: &Gemm, tile: &GemmTile) -> u32 {
    gemm.k.div_ceil(gemm.split_k).div_ceil(tile.block_k)
}

fn operand_bytes(gemm: &Gemm, tile: &GemmTile) -> (f64, f64) {
    let bytes = |rows: u32, bits: u32| f64::from(rows) * f64::from(tile.block_k) * f64::from(bits) / 8.0;
    (bytes(tile.block_m, gemm.a_bits), bytes(tile.block_n, gemm.b_bits))
}

/// The least shared memory that any compilation of the tile uses.
pub(super) fn least_shared_bytes(gemm: &Gemm, tile: &GemmTile, gpu: &GpuLimits) -> f64 {
    let (a_bytes, b_bytes) = operand_bytes(gemm, tile);
    // Weights that are unpacked first may bypass the pipeline.
    let b_bytes = if gemm.a_bits == gemm.b_bits { b_bytes } else { 0.0 };
    // Asynchronous copies came with Ampere, and a short loop may be unrolled in place of being pipelined.
    let ahead = if gpu.compute_capability.0 >= 8 { tile.stages.min(steps(gemm, tile)).saturating_sub(1) } else { 0 };
    ((a_bytes + b_bytes) * f64::from(ahead)).max(a_bytes).max(b_bytes)
}
