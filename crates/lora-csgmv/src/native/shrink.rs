//! Shrink on the GEMM core: `kernels/lora/shrink.cu`.

use tiletune_launch::native::{self, Build, Gemm, Value};
use tiletune_launch::{Call, Kernel, Plan, Source, Target, Work};
use tiletune_space::{Cluster, GpuLimits, NativePath, NativeTile, Rejection, Segments, Space};
use tiletune_tunecfg::{Entry, FileName, Layout};

use super::{Operands, Pool, RUNS, STANDARD_TOKENS, operands};
use crate::batch::ADAPTERS;
use crate::{Lora, LoraKernel};

const SOURCE: Source =
    Source::cuda(&[native::TYPES, native::GEMM_CORE, RUNS, include_str!("../../kernels/lora/shrink.cu")]);

/// One layer's shrink on the native kernel, for one kind of GPU. Its batch sizes are tokens.
#[derive(Clone, Debug)]
pub struct NativeShrink {
    pool: Pool,
    gemm: Gemm,
    path: Option<NativePath>,
}

/// The timed batch, for the cost model.
fn spread(tokens: u32) -> Segments {
    Segments::Spread { rows: tokens, expected_rows: tokens - tokens / 16, groups: ADAPTERS }
}

impl NativeShrink {
    /// The timed batches are cut into segments of `chunk_size`. `path` is by default the best that the GPU has.
    ///
    /// # Errors
    /// Why the kernel cannot run this layer.
    pub fn new(layer: Lora, chunk_size: u32, gpu: &GpuLimits, path: Option<NativePath>) -> Result<Self, Rejection> {
        Self::of(Pool::timed(LoraKernel::Shrink, layer, chunk_size, gpu)?, path)
    }

    pub(crate) fn of(pool: Pool, path: Option<NativePath>) -> Result<Self, Rejection> {
        let mut gemm = Gemm::new(pool.layer.narrow(), pool.layer.input, [pool.layer.dtype; 3]);
        gemm.shape.gathers = true;
        let native = Self { pool, gemm, path };
        native.build(&native.default_tile(1)).map(|_| native)
    }

    /// The GPU less the shared memory that the runs of so many blocks take.
    fn room(&self, blocks_per_sm: u32) -> GpuLimits {
        let (mut gpu, taken) = (self.pool.gpu.clone(), self.pool.shared_bytes());
        gpu.shared_bytes_per_block = gpu.shared_bytes_per_block.saturating_sub(taken);
        gpu.shared_bytes_per_sm = gpu.shared_bytes_per_sm.saturating_sub(taken.saturating_mul(blocks_per_sm));
        gpu
    }

    /// The core's default, no wider than the output. So narrow a product has few tiles, and may gain from a split along K.
    fn default_tile(&self, tokens: u32) -> NativeTile {
        let (shape, room) = (&self.gemm.shape, self.room(2));
        let mut tile = shape.default_tile(spread(tokens), &room, self.path);
        if tile.swap {
            return tile;
        }
        tile.block_n = tile.block_n.min(shape.n.next_multiple_of(16));
        let clusters = [Cluster::Alone, Cluster::SplitK(2), Cluster::SplitK(4), Cluster::SplitK(8)];
        let us = |cluster| {
            let mut split = tile;
            split.cluster = cluster;
            shape.estimate(&split, spread(tokens), &room).us()
        };
        tile.cluster = clusters.into_iter().min_by(|&a, &b| us(a).total_cmp(&us(b))).unwrap_or(Cluster::Alone);
        tile
    }

    pub(crate) fn build(&self, tile: &NativeTile) -> Result<Build, Rejection> {
        Ok(self.pool.define(self.gemm.build("lora_shrink", tile, &self.room(tile.blocks_per_sm))?))
    }

    /// The grid and the arguments.
    pub(crate) fn launch<P: Copy>(&self, tile: &NativeTile, on: Operands<P>) -> ([u32; 3], [Value<P>; 10]) {
        let (rows, groups) = (on.segments.tokens, self.pool.most_runs(&on.segments));
        let blocks = self.gemm.shape.grid(tile, Segments::Spread { rows, expected_rows: rows, groups }, &self.pool.gpu);
        let map = self.gemm.weight_map(tile, on.weights, self.pool.slots);
        let [input, weights, output] = [on.input, on.weights, on.output].map(Value::Pointer);
        let [bounds, slots, ranks, permutation, count] = on.segments.values();
        (
            [blocks, 1, 1],
            [map, input, weights, output, Value::Int(tile.group_m), bounds, slots, ranks, permutation, count],
        )
    }
}

impl Kernel for NativeShrink {
    type Config = NativeTile;

    fn source(&self) -> Source {
        SOURCE
    }

    /// The output is narrow: no tile need be wider than it, it is too small for bulk stores, and all weights fit in L2.
    fn space(&self, _: &Target) -> Space<NativeTile> {
        let (n, native) = (self.gemm.shape.n, self.clone());
        let even_cuts = (n.div_ceil(256)..=n.div_ceil(16)).map(|tiles| n.div_ceil(tiles).next_multiple_of(16));
        (self.gemm.shape.space(&self.pool.gpu, self.path, spread))
            .axis("block_n", even_cuts.chain([64]), |tile| &mut tile.block_n)
            .axis("async_store", [false], |tile| &mut tile.async_store)
            .axis("group_m", [], |tile| &mut tile.group_m)
            .require(move |tile, _| native.gemm.shape.block(tile, &native.room(tile.blocks_per_sm)).map(drop))
    }

    fn plan(&self, _: &Target, tokens: u32, tile: &NativeTile) -> Plan {
        let data = self.pool.data(tokens);
        let (grid, values) = self.launch(tile, operands(&data, tokens));
        Plan::new(Call::native(self.build(tile).expect("the space admitted the tile"), grid, values), data.check())
    }

    fn work(&self, tokens: u32) -> Work {
        self.pool.layer.least_work(tokens)
    }
}

impl Layout for NativeShrink {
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
