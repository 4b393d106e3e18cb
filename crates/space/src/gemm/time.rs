//! The time of one launch.
//!
//! A block repeats one step: load a slice of both operands, multiply. A multiprocessor completes steps no faster than
//! its busiest unit allows (the port to L2, the tensor cores, the instruction issue), and one block no faster than its
//! own chain of latencies. Blocks run in waves, and the whole launch is bounded by the memory bus.

use super::Gemm;
use super::block::{self, Block};
use super::traffic::{self, Grid, OUTPUT_BYTES};
use crate::{Estimate, GemmTile, GpuLimits};

/// From one kernel's end to the next one's first instruction, inside a CUDA graph.
const LAUNCH_US: f64 = 1.5;
/// A round trip to device memory under load.
const MEMORY_CYCLES: f64 = 1000.0;
/// One 32-byte sector a cycle is what a multiprocessor sustains from L2 when all of them load.
const PORT_BYTES_PER_CYCLE: f64 = 32.0;
/// A copy reaches 3.0 of an H100's 3.35 TB/s.
const BUS_EFFICIENCY: f64 = 0.9;
/// Warp schedulers in a multiprocessor, each issuing one instruction a cycle.
const SCHEDULERS: f64 = 4.0;
/// A lone warp issues about every other cycle, waiting on its own results.
const LONE_ISSUE_CYCLES: f64 = 2.0;
/// The barriers of one step and the latency of its first product.
const BARRIER_CYCLES: f64 = 100.0;

pub(super) fn estimate(gemm: &Gemm, tile: &GemmTile, block: &Block, gpu: &GpuLimits) -> Estimate {
    let grid = Grid::new(gemm, tile);
    let step = Step::new(gemm, tile, block, gpu);
    let steps = f64::from(block::steps(gemm, tile));
    let sm_count = f64::from(gpu.sm_count.max(1));
    let blocks = grid.row_tiles * grid.column_tiles * f64::from(gemm.split_k);
    let per_sm = (blocks / sm_count).ceil();
    let resident = block.resident.clamp(1.0, per_sm.max(1.0));

    // Around its loop a block waits for its first operands and stores its tile.
    let passes = if gemm.accumulates { 2.0 } else { 1.0 };
    let store = passes * f64::from(tile.block_m) * f64::from(tile.block_n) * OUTPUT_BYTES / PORT_BYTES_PER_CYCLE;
    let alone = steps * step.alone + passes * MEMORY_CYCLES + store;
    let busy = steps * step.busy + store;
    let wave = |blocks: f64| if blocks > 0.0 { soft_max(alone, blocks * busy) } else { 0.0 };
    let full_waves = (per_sm / resident).floor();
    let cycles = full_waves * wave(resident) + wave(per_sm - full_waves * resident);

    let bytes = grid.memory_bytes(gemm, tile, resident * sm_count, gpu);
    let bus_us = bytes / (BUS_EFFICIENCY * gpu.memory_bytes_per_s) * 1e6;
    let launches = if traffic::partial_bytes(gemm) > 0.0 { 2.0 } else { 1.0 };
    let us = launches * LAUNCH_US + soft_max(cycles / gpu.clock_hz * 1e6, bus_us);

    // A doubling of a tile's side is a new kernel. A deeper pipeline changes less and less, and the order of the
    // blocks changes little, and nothing once a group holds all the row tiles.
    let log2 = |value: u32| f64::from(value.max(1)).log2();
    Estimate::new(if block.resident > 0.0 { us } else { f64::INFINITY })
        .with_build_cost(block.build_cost())
        .with_feature(0.7 * log2(tile.block_m))
        .with_feature(0.7 * log2(tile.block_n))
        .with_feature(0.5 * log2(tile.block_k))
        .with_feature(0.5 * log2(tile.warps))
        .with_feature(0.7 * log2(tile.stages))
        .with_feature(0.04 * f64::from(tile.group_m).clamp(1.0, grid.row_tiles.max(1.0)).log2())
        .with_feature(0.4 * resident.log2())
        .with_feature(f64::from(u8::from(gemm.swapped)) + 0.5 * log2(gemm.split_k))
}

/// The cycles of one step along K.
struct Step {
    /// For a block that has its multiprocessor to itself.
    alone: f64,
    /// Of the multiprocessor's busiest unit, which resident blocks share.
    busy: f64,
}

impl Step {
    fn new(gemm: &Gemm, tile: &GemmTile, block: &Block, gpu: &GpuLimits) -> Self {
        let warps = f64::from(tile.warps);
        let threads = 32.0 * warps;
        // A spilled register is stored and loaded in each step. L1 absorbs a few; many go to L2.
        let spill_bytes = 8.0 * block.spilled * threads * (block.spilled / 256.0).min(1.0);
        // Rows shorter than a 128-byte line waste part of each request.
        let row_bytes = f64::from(tile.block_k) * f64::from(gemm.a_bits.min(gemm.b_bits)) / 8.0;
        let short_rows = 1.0 + 0.1 * (128.0 / row_bytes - 1.0).max(0.0);
        let port = (block.step_bytes * short_rows + spill_bytes) / PORT_BYTES_PER_CYCLE;
        let products = block.accumulators * threads * f64::from(tile.block_k);
        let tensor = products / products_per_cycle(gemm, block, gpu);
        let instructions = instructions(gemm, tile, block);
        let issue = instructions * warps / SCHEDULERS;

        // `wgmma` runs beside the next step's loads, unless its result is needed at once or no buffer is free.
        let overlapped = block.wgmma && !gemm.block_scaled && tile.stages > 2;
        let feeding = BARRIER_CYCLES + issue.max(instructions * LONE_ISSUE_CYCLES);
        let work = if overlapped { soft_max(port, tensor + feeding) } else { soft_max(port, feeding) + tensor };
        // The steps in flight share one round trip to memory.
        let in_flight = f64::from(tile.stages.saturating_sub(1).min(block::steps(gemm, tile))).max(0.8);
        Self {
            alone: soft_max(work, (MEMORY_CYCLES + work) / in_flight),
            busy: soft_max(port, soft_max(tensor, issue)),
        }
    }
}

/// The multiply-adds of a multiprocessor's tensor cores, by the data sheets.
fn products_per_cycle(gemm: &Gemm, block: &Block, gpu: &GpuLimits) -> f64 {
    let at_16_bits = match gpu.compute_capability {
        // Without `wgmma`, Hopper reaches about 60% of its peak.
        (9 | 10, _) if block.wgmma => 2048.0,
        (9 | 10, _) => 1250.0,
        (8, 0) => 1024.0,
        _ => 512.0,
    };
    at_16_bits * 16.0 / f64::from(gemm.a_bits.max(gemm.b_bits).max(8))
}

/// The instructions that one warp issues in a step.
fn instructions(gemm: &Gemm, tile: &GemmTile, block: &Block) -> f64 {
    let block_k = f64::from(tile.block_k);
    // Loop control, then an address, a mask and a copy for each load.
    let mut count = 30.0 + 5.0 * block.loads + 2.0 * block.spilled;
    if !block.wgmma {
        // A warp's share of the tile is about square, and both its sides pass through 4-byte registers.
        let side = (32.0 * block.accumulators).sqrt();
        let operand_registers = 2.0 * side * block_k * f64::from(gemm.a_bits) / 8.0 / 128.0;
        count += operand_registers + block.accumulators / 4.0 * block_k / 16.0;
    }
    if gemm.block_scaled {
        // Fetch and spread the scales, then two multiplications for each sum.
        count += 80.0 + 2.0 * block.accumulators;
    }
    if gemm.a_bits != gemm.b_bits {
        // Unpack, convert and scale each weight.
        count += 3.0 * f64::from(tile.block_n) * block_k / (32.0 * f64::from(tile.warps));
    }
    count
}

/// The larger of two times that overlap well but not perfectly: their 4-norm, 19% over either when they are equal.
fn soft_max(a: f64, b: f64) -> f64 {
    (a.powi(4) + b.powi(4)).sqrt().sqrt()
}
