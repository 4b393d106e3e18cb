//! Expand, a stream over the output: `kernels/lora/expand.cu`.

use serde::{Deserialize, Serialize};
use tiletune_launch::native::{self, Build, Value};
use tiletune_launch::{Call, Kernel, Plan, Source, Target, Work};
use tiletune_space::{Estimate, GpuLimits, Rejection, Space};
use tiletune_tunecfg::{Entry, FileName, Layout};

use super::{Operands, Pool, RUNS, STANDARD_TOKENS, operands};
use crate::{Lora, LoraKernel};

const SOURCE: Source = Source::cuda(&[native::TYPES, RUNS, include_str!("../../kernels/lora/expand.cu")]);

/// The columns that a warp takes.
const STRIP: u32 = 64;

/// An entry of the native expand table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExpandTile {
    /// The tokens for which a warp keeps a strip's weights.
    pub block_m: u32,
    /// The tokens that it moves at a time: 8, 16 or 32.
    pub step: u32,
    /// Warps in a block.
    pub warps: u32,
    /// Warps on an SM, which bounds their registers.
    pub warps_per_sm: u32,
}

/// One layer's expand on the native kernel, for one kind of GPU. Its batch sizes are tokens.
#[derive(Clone, Debug)]
pub struct NativeExpand {
    pool: Pool,
}

impl NativeExpand {
    /// The timed batches are cut into segments of `chunk_size`.
    ///
    /// # Errors
    /// Why the kernel cannot run this layer.
    pub fn new(layer: Lora, chunk_size: u32, gpu: &GpuLimits) -> Result<Self, Rejection> {
        Self::of(Pool::timed(LoraKernel::Expand, layer, chunk_size, gpu)?)
    }

    pub(crate) fn of(pool: Pool) -> Result<Self, Rejection> {
        let whole = pool.layer.slices.iter().all(|&width| width > 0 && width.is_multiple_of(8));
        Rejection::unless(whole, "rows are moved 16 bytes at a time, so each slice's width must be a multiple of 8")?;
        Ok(Self { pool })
    }

    fn strips(&self) -> u32 {
        self.pool.layer.slices.iter().map(|width| width.div_ceil(STRIP)).sum()
    }

    /// The registers that hold a strip's weights.
    fn weight_registers(&self) -> u32 {
        match self.pool.layer.rank {
            ..=16 => 16,
            rank @ ..=128 => rank.next_multiple_of(32),
            _ => 64,
        }
    }

    /// By how many registers a thread falls short of what the compiler would like.
    fn spilled(&self, tile: &ExpandTile) -> u32 {
        let per_token = 3 + self.weight_registers() / 64;
        let available = (self.pool.gpu.registers_per_sm / (32 * tile.warps_per_sm) / 8 * 8).min(255);
        (self.weight_registers() + per_token * tile.step + 36).saturating_sub(available)
    }

    fn check(&self, tile: &ExpandTile) -> Result<(), Rejection> {
        Rejection::unless(matches!(tile.step, 8 | 16 | 32), "a step is 8, 16 or 32 tokens")?;
        Rejection::unless((tile.step..=1 << 16).contains(&tile.block_m), "block_m is from one step to 65536")?;
        let warps = (1..=tile.warps_per_sm).contains(&tile.warps) && tile.warps_per_sm.is_multiple_of(tile.warps);
        Rejection::unless(
            warps && tile.warps_per_sm <= 32 && tile.warps_per_sm / tile.warps <= 16,
            "an SM has up to 32 warps, in up to 16 whole blocks",
        )?;
        Rejection::unless(self.spilled(tile) <= 16, "a step needs more registers than a thread can have")
    }

    /// Every warp pays for its weights once a tile and for a trip to memory at each step, unless memory is the limit.
    fn estimate(&self, tile: &ExpandTile, tokens: u32) -> Estimate {
        const TRIP_US: f64 = 0.7;
        let (gpu, batch) = (&self.pool.gpu, self.pool.layer.batch(tokens, self.pool.chunk_size));
        let counts = &batch.counts()[1..];
        let items =
            f64::from(self.strips()) * counts.iter().map(|count| f64::from(count.div_ceil(tile.block_m))).sum::<f64>();
        let rounds = (items / f64::from(gpu.sm_count * tile.warps_per_sm)).ceil();
        let steps = counts.iter().copied().max().unwrap_or(0).min(tile.block_m).div_ceil(tile.step);
        let latency_us = rounds * (0.5 + f64::from(steps) * (TRIP_US + 0.005 * f64::from(tile.step)));
        let busy_sms = (items / f64::from(tile.warps)).clamp(1.0, gpu.sm_count.into());
        let weights_us = 1e6 * items * f64::from(128 * self.pool.layer.rank) / (40.0 * busy_sms * gpu.clock_hz);
        let stream_us = self.work(tokens).floor_us(gpu) + 0.5 * weights_us;
        Estimate::new(
            1.5 + (latency_us.powi(4) + stream_us.powi(4)).powf(0.25) * (1.0 + 0.005 * f64::from(self.spilled(tile))),
        )
        .with_feature(f64::from(tile.step * tile.warps_per_sm).log2())
    }

    /// The best by the cost model among a few tiles that need few binaries.
    fn default_tile(&self, tokens: u32) -> ExpandTile {
        let tile = |block_m: u32, warps_per_sm| ExpandTile { block_m, step: block_m.min(16), warps: 4, warps_per_sm };
        let warps_per_sm = [16, 12].into_iter().find(|&warps| self.spilled(&tile(16, warps)) == 0).unwrap_or(8);
        let tiles = [8, 16, 32, 64, 128].map(|block_m| tile(block_m, warps_per_sm));
        let us = |tile: &ExpandTile| self.estimate(tile, tokens).us();
        tiles.into_iter().min_by(|a, b| us(a).total_cmp(&us(b))).expect("there are tiles")
    }

    /// `block_m` is no part of the build, being an argument.
    pub(crate) fn build(&self, tile: &ExpandTile) -> Result<Build, Rejection> {
        self.check(tile)?;
        let layer = &self.pool.layer;
        let offsets: Vec<_> = layer.offsets().iter().map(u32::to_string).collect();
        let build = Build::new("lora_expand", 32 * tile.warps)
            .define_type("TYPE", layer.dtype)
            .define("SLICES", layer.slices.len())
            .define("SLICE_OFFSETS", offsets.join(", "))
            .define("WIDTH", layer.output())
            .define("STRIPS", self.strips())
            .define("GROUPS", tile.step / 8)
            .define("WARPS", tile.warps)
            .define("BLOCKS_PER_SM", tile.warps_per_sm / tile.warps);
        Ok(self.pool.define(build))
    }

    /// The grid and the arguments.
    pub(crate) fn launch<P: Copy>(&self, tile: &ExpandTile, on: Operands<P>) -> ([u32; 3], [Value<P>; 11]) {
        let tokens = on.segments.tokens;
        let tiles = tokens.min(tokens / tile.block_m + self.pool.most_runs(&on.segments));
        let warps = tiles.saturating_mul(self.strips()).min(self.pool.gpu.sm_count * tile.warps_per_sm);
        let [input, weights, output] = [on.input, on.weights, on.output].map(Value::Pointer);
        let stride = Value::Int(on.output_stride.unwrap_or_else(|| self.pool.layer.output()));
        let (scalings, block_m) = (Value::optional(on.scalings), Value::Int(tile.block_m));
        let [bounds, slots, ranks, permutation, count] = on.segments.values();
        (
            [warps.div_ceil(tile.warps), 1, 1],
            [input, weights, output, stride, scalings, block_m, bounds, slots, ranks, permutation, count],
        )
    }
}

impl Kernel for NativeExpand {
    type Config = ExpandTile;

    fn source(&self) -> Source {
        SOURCE
    }

    fn space(&self, _: &Target) -> Space<ExpandTile> {
        let (native, model) = (self.clone(), self.clone());
        Space::new(self.default_tile(1))
            .axis("block_m", [8, 16, 32, 64, 128, 256], |tile| &mut tile.block_m)
            .axis("step", [8, 16, 32], |tile| &mut tile.step)
            .axis("warps", [2, 4, 8], |tile| &mut tile.warps)
            .axis("warps_per_sm", [8, 12, 16, 24], |tile| &mut tile.warps_per_sm)
            .require(move |tile, _| native.check(tile))
            .estimate(move |tile, tokens| model.estimate(tile, tokens))
    }

    fn plan(&self, _: &Target, tokens: u32, tile: &ExpandTile) -> Plan {
        let data = self.pool.data(tokens);
        let (grid, values) = self.launch(tile, operands(&data, tokens));
        Plan::new(Call::native(self.build(tile).expect("the space admitted the tile"), grid, values), data.check())
    }

    fn work(&self, tokens: u32) -> Work {
        self.pool.layer.least_work(tokens)
    }
}

impl Layout for NativeExpand {
    fn file_name(&self) -> FileName {
        self.pool.file_name()
    }

    fn standard_batch_sizes(&self) -> Vec<u32> {
        STANDARD_TOKENS.into()
    }

    fn default_entry(&self, tokens: u32) -> Entry {
        Entry::from_typed(&self.default_tile(tokens)).expect("a tile is a JSON object")
    }
}
