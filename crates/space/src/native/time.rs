//! The cost model of the GEMM core, in cycles of one SM. A stage takes as long as its slowest part: the tensor cores,
//! the path from L2, or the memory latency that the pipeline cannot hide.

use super::{Cluster, NativeBlock, NativeGemm, NativePath, NativeTile, Segments};
use crate::{Estimate, GpuLimits};

/// What one SM can take from L2 when it has the fabric to itself, and when all SMs load at once.
const L2_BYTES_PER_CYCLE: [f64; 2] = [60.0, 42.0];
/// A load that misses L2.
const MEMORY_LATENCY: f64 = 1300.0;
/// Starting a kernel and draining it.
const LAUNCH: f64 = 2500.0;
/// Waiting for a product to end, before its sums can be scaled.
const DRAIN: f64 = 130.0;
/// What a loading warp needs to start a stage's scales, and its other copies.
const LOADING: [f64; 2] = [380.0, 250.0];
/// Output bytes in a cycle: stored from an unswapped tile, from a swapped one, and left in shared memory.
const STORE_RATES: [f64; 3] = [17.0, 7.0, 110.0];
/// The instructions that unpack a slab of 4-bit weights.
const UNPACK: f64 = 110.0;

/// The tokens of a typical segment, and the number of such segments.
pub(super) fn typical(segments: Segments) -> (u32, u32) {
    match segments {
        Segments::One(rows) => (rows.max(1), 1),
        Segments::Two(first, second) => (first.max(second).max(1), 1),
        Segments::Spread { expected_rows, groups, .. } => {
            let (rows, groups) = (f64::from(expected_rows.max(1)), f64::from(groups.max(1)));
            let busy = groups * (1.0 - (1.0 - 1.0 / groups).powf(rows));
            ((rows / busy).ceil() as u32, busy.round().max(1.0) as u32)
        }
    }
}

/// The row tiles to expect, the tokens in all, and the matrices that are read.
fn extent(segments: Segments, tile_rows: u32) -> (f64, f64, f64) {
    let tiles = |rows: u32| f64::from(rows.div_ceil(tile_rows));
    match segments {
        Segments::One(rows) => (tiles(rows), rows.into(), 1.0),
        Segments::Two(first, second) => (tiles(first) + tiles(second), f64::from(first) + f64::from(second), 2.0),
        Segments::Spread { expected_rows, .. } => {
            // Segments differ by chance and by popularity.
            let (rows, busy) = typical(segments);
            let deviation = f64::from(rows - 1).sqrt().hypot(0.3 * f64::from(rows));
            let samples = [-1.3, -0.5, 0.0, 0.5, 1.3].map(|z| tiles((f64::from(rows) + z * deviation).max(1.0) as u32));
            (f64::from(busy) * samples.iter().sum::<f64>() / 5.0, expected_rows.into(), busy.into())
        }
    }
}

pub(super) fn estimate(
    gemm: &NativeGemm,
    tile: &NativeTile,
    block: &NativeBlock,
    segments: Segments,
    gpu: &GpuLimits,
) -> Estimate {
    // A second segment that fits in one block's tile comes last, and its blocks do little but stream weights.
    let (segments, tail) = match segments {
        Segments::Two(main @ 1.., tail @ 1..) if tail <= tile.block_m.min(64) => (Segments::One(main), tail),
        segments => (segments, 0),
    };
    let tail_blocks = f64::from(tail.min(1) * gemm.n.div_ceil(gemm.columns(tile)) * tile.cluster.split_k());
    let (row_tiles, rows, matrices) = extent(segments, tile.cluster_rows());
    let matrices = matrices + tail_blocks.min(1.0);
    let (sms, cluster, split) =
        (f64::from(gpu.sm_count), f64::from(tile.cluster.blocks()), f64::from(tile.cluster.split_k()));
    let blocks = row_tiles.max(1.0) * f64::from(gemm.column_tiles(tile)) * cluster;
    // Large clusters leave a few SMs of each group idle.
    let usable_sms = if cluster > 2.0 { 0.93 * sms } else { sms };
    // Claimed tiles come in numbers that only the device knows, so on average the last wave is half full.
    let claimed = matches!(segments, Segments::Spread { .. }) && blocks > 2.0 * usable_sms;
    let per_sm = if claimed { blocks / usable_sms + 0.5 } else { (blocks / usable_sms).ceil() };
    let is_dealt = !matches!(segments, Segments::Spread { .. });
    let per_sm = if is_dealt { per_sm - gemm.saved_by_halves(tile, blocks, sms) } else { per_sm };
    // `THIN_TURNS` in the kernel.
    let thin_turns = f64::from(tile.block_m * tile.block_n) / 20480.0;
    let idle = per_sm * usable_sms - blocks;
    let tail_tiles = match (tail_blocks / idle.max(1e-3)).ceil() {
        _ if gemm.has_remnant(tile, tail, idle as u32, gpu) => 0.0,
        turns if turns <= thin_turns.ceil() => (turns / thin_turns.max(1.0) - 1.0).max(0.0),
        _ => thin_turns.max(1.0).recip(),
    };
    let together = per_sm.min(tile.blocks_per_sm.into());
    let filled = (rows / (row_tiles * f64::from(tile.cluster_rows()))).min(1.0);

    let [p, q] = [tile.sides().0, tile.sides().1].map(f64::from);
    // `NARROWS` in the kernel: on average, half a step of each segment is padding.
    let step = f64::from(gemm.width_step(tile));
    let q = (q * filled + 0.5 * step * (matrices / row_tiles.max(1.0)).min(1.0)).clamp(step, q);
    let slabs = if tile.swap { p / 64.0 } else { (p * filled / 64.0).ceil().max(1.0) };
    let slowdown = match tile.path {
        NativePath::Wgmma => 1.0,
        NativePath::Mma if gemm.input_bits == 8 => 4.0,
        _ => 1.8,
    };
    let slab = slowdown * f64::max(2.0 * q, if gemm.packing.is_some() { UNPACK } else { 64.0 + q });
    let drain = DRAIN * f64::from(tile.sides().1 / gemm.product_width(tile));
    let scaling = gemm
        .scale_block
        .map_or(0.0, |[_, k]| f64::from(128_u32.div_ceil(k)) * (drain + q * if tile.swap { 1.3 } else { 0.7 }));
    let scaling = scaling + if gemm.packing.is_some() { UNPACK } else { 0.0 };
    let own_chain = (slabs / f64::from(block.warpgroups)).ceil() * (slab + scaling);

    let [input_share, weight_share] =
        [Cluster::SharedInput, Cluster::SharedWeights].map(|shared| if tile.cluster == shared { 0.6 } else { 1.0 });
    let weight_bytes = f64::from(gemm.weight_bytes(tile));
    let stage_bytes = 128.0 * f64::from(tile.block_m) * filled.max(0.25) * input_share + weight_bytes * weight_share;
    let crowding = (blocks / sms).min(1.0);
    let l2_rate = L2_BYTES_PER_CYCLE[0] + (L2_BYTES_PER_CYCLE[1] - L2_BYTES_PER_CYCLE[0]) * crowding;
    let throughput = soft_max(slabs * slab, stage_bytes / l2_rate);
    let loading = LOADING[usize::from(gemm.scale_block.is_none())].max(MEMORY_LATENCY / f64::from(block.stages - 1));
    let stage = soft_max(together * throughput, own_chain.max(loading));

    let stored_bytes = f64::from(tile.block_m * gemm.columns(tile) * gemm.output_bits / 8) * filled;
    // `STORES_LAST_TILE` in the kernel.
    let staged = if gemm.is_large_run(tile) && per_sm == 1.0 && block.stages >= tile.block_n / 64 {
        tile.block_n / 64 * 64
    } else {
        block.staged_columns
    };
    let staged = f64::from(staged) / f64::from(gemm.columns(tile));
    let epilogue = 300.0
        + stored_bytes * ((1.0 - staged) / STORE_RATES[usize::from(tile.swap)] + staged / STORE_RATES[2])
        + if split > 1.0 { 700.0 + p * q / 8.0 } else { 0.0 };
    let tile_cycles = (f64::from(gemm.k_tiles()) / split).ceil() * stage + epilogue;
    let compute_us = 1e6 * (per_sm + tail_tiles) / together * tile_cycles / gpu.clock_hz;

    let weight_rows = f64::from(gemm.n) * if gemm.gated { 2.0 } else { 1.0 };
    let bits = f64::from(gemm.k)
        * (matrices * weight_rows * f64::from(gemm.weight_bits) + rows * f64::from(gemm.input_bits))
        + rows * f64::from(gemm.n) * f64::from(gemm.output_bits);
    let memory_us = 1e6 * bits / 8.0 / gpu.memory_bytes_per_s;
    let quantiser_us = match gemm.is_quantised_next && !gemm.tile_quantises(tile) {
        true => 1e6 * (3.0 * rows * f64::from(gemm.n) / gpu.memory_bytes_per_s + LAUNCH / gpu.clock_hz),
        false => 0.0,
    };
    Estimate::new(soft_max(compute_us, memory_us) + quantiser_us + 1e6 * (LAUNCH + MEMORY_LATENCY) / gpu.clock_hz)
        .with_feature((p * q).log2() / 2.0)
        .with_feature(f64::from(block.stages).log2())
        .with_feature(2.0 * blocks / (per_sm * sms))
        .with_feature(together)
}

/// Two limits that are close slow each other down.
fn soft_max(a: f64, b: f64) -> f64 {
    (a.powi(8) + b.powi(8)).powf(0.125)
}
