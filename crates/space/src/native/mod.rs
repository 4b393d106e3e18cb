//! The choices of tiletune's own GEMM core, and what follows from them. `kernels/gemm/layout.cuh` is the other half.

mod choose;
mod packing;
mod predict;
mod tile;
mod time;

pub use packing::Packing;
pub use tile::{Cluster, NativePath, NativeTile};

use crate::{GpuLimits, Rejection};

/// Deeper pipelines hide no more latency.
const MOST_STAGES: u32 = 16;
/// The shared memory that the driver keeps for each block.
const RESERVED_BYTES: u32 = 1024;
/// The barriers of a split and of staged rows.
const BARRIER_BYTES: u32 = 48;
/// How far two stages may pass a block's part of the SM. The first release needed up to this much less, and a tile
/// that it stored must still run, if with one block fewer on an SM at a time.
const OVERDRAFT_BYTES: u32 = 640;

/// What the core computes: tokens of `k` columns times `n` weight rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NativeGemm {
    /// The output width.
    pub n: u32,
    /// The input width.
    pub k: u32,
    /// Of an input element: 8 or 16.
    pub input_bits: u32,
    /// Of a weight: 4, 8 or 16.
    pub weight_bits: u32,
    /// Of an output element: 16 or 32.
    pub output_bits: u32,
    /// Whether the weights are `n` gate rows and `n` up rows, and the output is `silu(gate) * up`.
    pub gated: bool,
    /// Whether input rows are picked by index.
    pub gathers: bool,
    /// Whether picked rows often follow one another, and are then loaded as contiguous ones are.
    pub gathers_runs: bool,
    /// The block of weights, `[n, k]`, that shares a scale, if sums are scaled block by block.
    pub scale_block: Option<[u32; 2]>,
    /// The format of 4-bit weights.
    #[doc(hidden)]
    pub packing: Option<Packing>,
    /// Whether the output is next quantised by groups of 128 columns, which some tiles do themselves.
    #[doc(hidden)]
    pub is_quantised_next: bool,
    /// Whether output rows follow one another, so that TMA can store them in boxes of 64 columns.
    #[doc(hidden)]
    pub has_output_map: bool,
}

/// How a launch's tokens are divided among weight matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Segments {
    /// So many tokens, on one matrix.
    One(u32),
    /// So many on each of two matrices.
    Two(u32, u32),
    /// Tokens spread over matrices in a way that only the device knows.
    Spread {
        /// The most tokens that there can be.
        rows: u32,
        /// The tokens to expect.
        expected_rows: u32,
        /// The matrices.
        groups: u32,
    },
}

/// What follows from a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NativeBlock {
    /// Warpgroups that multiply.
    pub warpgroups: u32,
    /// All threads, the loading ones included.
    pub threads: u32,
    /// Stages of the pipeline: as many as fit.
    pub stages: u32,
    /// The columns of a tile that leave through the copy engine.
    pub staged_columns: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
}

impl NativeGemm {
    /// A plain product of operands of `bits` bits, with a 16-bit output.
    pub fn new(n: u32, k: u32, bits: u32) -> Self {
        let (gated, gathers, gathers_runs, scale_block, packing, is_quantised_next) = Default::default();
        let (input_bits, weight_bits, output_bits) = (bits, bits, 16);
        Self {
            n,
            k,
            input_bits,
            weight_bits,
            output_bits,
            gated,
            gathers,
            gathers_runs,
            scale_block,
            packing,
            is_quantised_next,
            has_output_map: false,
        }
    }

    /// Whether any tile can run this shape on `gpu`.
    ///
    /// # Errors
    /// Why none can.
    pub fn supported(&self, gpu: &GpuLimits) -> Result<(), Rejection> {
        let [scale_n, scale_k] = self.scale_block.unwrap_or([16, 128]);
        let reason = if gpu.compute_capability.0 < 8 {
            "the native kernels need SM 8.0 or later".into()
        } else if self.n == 0 || self.k == 0 || !self.k.is_multiple_of(128 / self.weight_bits) {
            format!(
                "rows are copied 16 bytes at a time, so K must be a multiple of {}, and N at least 1",
                128 / self.weight_bits
            )
        } else if scale_n == 0 || !scale_n.is_multiple_of(16) {
            "a scale block must span a multiple of 16 output channels".into()
        } else if scale_k == 0 || !(scale_k == 32 || scale_k == 64 || scale_k.is_multiple_of(128)) {
            "a scale block must span 32, 64 or a multiple of 128 input columns".into()
        } else if self.gated && self.scale_block.is_some() && !self.n.is_multiple_of(scale_n) {
            "a scale block must not hold both gate and up rows".to_owned()
        } else if let Some(packing) = self.packing
            && (packing.group() < 32 && packing != Packing::Nvfp4 || !self.k.is_multiple_of(packing.stored_group()))
        {
            format!("groups of {} are no multiple of 32, or do not divide {} columns", packing.stored_group(), self.k)
        } else if self.is_quantised_next && (!self.n.is_multiple_of(128) || self.output_bits != 16) {
            "an output that is quantised has 16 bits at first, and whole groups of 128 columns".into()
        } else {
            return Ok(());
        };
        Err(Rejection::new(reason))
    }

    /// The best instructions that `gpu` has for this product.
    pub fn path(&self, gpu: &GpuLimits) -> NativePath {
        [NativePath::Wgmma, NativePath::MmaFp8].into_iter().find(|&path| self.has(path, gpu)).unwrap_or(NativePath::Mma)
    }

    fn has(&self, path: NativePath, gpu: &GpuLimits) -> bool {
        match path {
            NativePath::Wgmma => {
                gpu.compute_capability == (9, 0) && (self.input_bits == self.weight_bits || self.packing.is_some())
            }
            NativePath::MmaFp8 => gpu.compute_capability >= (8, 9) && self.input_bits == 8,
            NativePath::Mma => true,
        }
    }

    /// The output columns of one block.
    pub fn columns(&self, tile: &NativeTile) -> u32 {
        if self.gated { tile.block_n / 2 } else { tile.block_n }
    }

    /// Whether a tile writes FP8 and its scales. After any other, the quantiser is a kernel of its own.
    #[doc(hidden)]
    pub fn tile_quantises(&self, tile: &NativeTile) -> bool {
        let has_group = self.columns(tile) == 128 && tile.cluster.split_k() == 1;
        self.is_quantised_next && has_group && tile.path == NativePath::Wgmma
    }

    /// A wide swapped tile multiplies only as many steps of this many tokens as it needs. Each width is a loop of its
    /// own in the binary, so there are few. A block-scaled tile that is too wide for two sets of sums is multiplied in
    /// halves. For other tiles it is the whole side.
    pub fn width_step(&self, tile: &NativeTile) -> u32 {
        let (side, hopper) = (tile.sides().1, tile.path == NativePath::Wgmma);
        if hopper && !tile.swap && self.scale_block.is_some() && side > 192 {
            return side / 2;
        }
        let most_widths = match (self.packing, self.scale_block) {
            // With more, ptxas serialises products whose first side is in registers.
            (Some(_), _) if side > 64 && tile.block_n / 64 > self.warpgroups(tile) => 3,
            (Some(_), _) => 4,
            (None, Some(_)) => 6,
            (None, None) => 12,
        };
        let narrows = hopper && tile.swap && side >= 64;
        let fits = |step: &u32| narrows && side.is_multiple_of(*step) && side / step <= most_widths;
        [16, 24, 32, 48, 64].into_iter().find(fits).unwrap_or(side)
    }

    /// Whether a tile of gathered runs is so large that its block has an SM to itself, and time for a remnant.
    #[doc(hidden)]
    pub fn is_large_run(&self, tile: &NativeTile) -> bool {
        let is_large = tile.block_m * tile.block_n >= 128 * 192 && tile.blocks_per_sm == 1 && !tile.swap;
        let has_runs = self.gathers_runs && self.has_output_map && self.stores_whole_rows(tile);
        is_large && has_runs && tile.path == NativePath::Wgmma
    }

    /// Whether `kernels/gemm/remnant.cuh` takes what so many idle blocks leave of a thin tail: `Deal` in the kernel.
    fn has_remnant(&self, tile: &NativeTile, tokens: u32, idle: u32, gpu: &GpuLimits) -> bool {
        let share = self.n.saturating_sub(idle * self.columns(tile)).div_ceil(gpu.sm_count);
        let [two, four] = if self.n > 4096 { [32, 20] } else { [24, 16] };
        let fits = tokens <= 2 && share <= two || tokens <= 4 && share <= four;
        fits && self.is_large_run(tile) && self.input_bits == 16 && self.k.is_multiple_of(64)
    }

    /// `IS_THIN` in the kernel: a tile of 4-bit weights that takes `mma.sync` on Hopper too.
    fn is_thin(&self, tile: &NativeTile) -> bool {
        self.packing.is_some() && tile.path == NativePath::Wgmma && tile.block_m <= 32
    }

    /// The bytes of weights in a stage.
    fn weight_bytes(&self, tile: &NativeTile) -> u32 {
        let plain = 128 * tile.block_n * self.weight_bits / self.input_bits;
        self.packing.map_or(plain, |packing| packing.stage_bytes(tile.block_n))
    }

    /// The rows of the second side in the widest product.
    fn product_width(&self, tile: &NativeTile) -> u32 {
        if tile.swap { tile.block_m } else { self.width_step(tile) }
    }

    /// The part of a wave that is saved where the last one is cut into half tiles: `HAS_HALF_TILES` in the kernel.
    fn saved_by_halves(&self, tile: &NativeTile, blocks: f64, sms: f64) -> f64 {
        let is_plain = !self.gated && !self.gathers && self.scale_block.is_some_and(|[n, _]| n == 128);
        let has_halves = is_plain && !tile.swap && tile.block_n == 256 && tile.cluster == Cluster::SharedWeights;
        let rest = blocks % sms;
        if has_halves && blocks > sms && rest > 0.0 && rest <= sms / 2.0 { 0.4 } else { 0.0 }
    }

    fn k_tiles(&self) -> u32 {
        self.k.div_ceil(1024 / self.input_bits)
    }

    fn warpgroups(&self, tile: &NativeTile) -> u32 {
        // A lane must hold the gate and the up of a column, which swapped are two waves.
        if tile.sides().0 <= if tile.swap && self.gated { 128 } else { 64 } { 1 } else { 2 }
    }

    /// The block that a tile makes.
    ///
    /// # Errors
    /// Why the tile cannot run.
    pub fn block(&self, tile: &NativeTile, gpu: &GpuLimits) -> Result<NativeBlock, Rejection> {
        self.check(tile, gpu)?;
        let ((p, q), warpgroups, columns) = (tile.sides(), self.warpgroups(tile), self.columns(tile));
        let hopper = tile.path == NativePath::Wgmma;
        let threads = 128 * (warpgroups + u32::from(hopper));

        let sums = p / 64 / warpgroups * q / 2;
        let addressing = if hopper { 30 } else { 40 + 8 * (tile.block_m + tile.block_n) / threads };
        let partial = if self.scale_block.is_some() { self.product_width(tile) / 2 } else { 0 };
        let each_slab = if self.is_thin(tile) { 12 } else { 24 };
        let unpacking = if self.packing.is_some() { each_slab * p / 64 / warpgroups } else { 0 };
        let registers = sums + partial + unpacking + addressing;
        let available = match hopper && warpgroups == 2 && tile.blocks_per_sm == 1 {
            true => 224,
            false => (gpu.registers_per_sm / (threads * tile.blocks_per_sm) / 8 * 8).min(255),
        };
        if registers > available {
            return Err(Rejection::new("the sums need more registers than a thread can have"));
        }

        let [scale_n, scale_k] = self.scale_block.unwrap_or([columns, 128]);
        let weight_scales = tile.block_n / columns * (columns.div_ceil(scale_n) + 1).max(4);
        let scale_bytes = 128_u32.div_ceil(scale_k) * (4 * (tile.block_m + 4 + weight_scales)).next_multiple_of(16);
        let operand_bytes = 128 * tile.block_m + self.weight_bytes(tile);
        let stage_bytes = operand_bytes + 16 + if self.scale_block.is_some() { scale_bytes } else { 0 };
        let split = tile.cluster.split_k();
        let (step, padding) = if self.has_output_map { (64, 0) } else { (16, 16) };
        let (stageable, staging_bytes) = (columns / step * step, |columns| tile.block_m * (2 * columns + padding));
        let outbox_bytes = match tile.async_store {
            true => staging_bytes(stageable).max(16),
            false if tile.swap && self.tile_quantises(tile) => 32 * tile.block_m,
            false => 16 + (split - 1) * (4 * warpgroups).div_ceil(split) * sums * 128,
        };
        // `TURN_SLOTS` in the kernel.
        let bookkeeping_bytes = BARRIER_BYTES + 24 * (MOST_STAGES.div_ceil(self.k_tiles()) + 4);
        let fixed_bytes = bookkeeping_bytes + outbox_bytes + if self.scale_block.is_some() { 0 } else { scale_bytes };
        let part = (gpu.shared_bytes_per_sm / tile.blocks_per_sm).saturating_sub(RESERVED_BYTES);
        let room = (fixed_bytes + 2 * stage_bytes).clamp(part, part + OVERDRAFT_BYTES).min(gpu.shared_bytes_per_block);
        let useful = if split > 1 || !hopper { self.k_tiles().div_ceil(split) + 1 } else { MOST_STAGES };
        let stages = (room.saturating_sub(fixed_bytes) / stage_bytes).min(useful).min(MOST_STAGES);
        if stages < 2 {
            return Err(Rejection::new("two stages need more shared memory than a block can have"));
        }
        // Without `async_store`, what the stages leave over still takes some of the columns, unless the warp that would
        // store them is needed to gather.
        let takes_spare = hopper && !tile.swap && (!self.gathers || self.gathers_runs) && self.stores_whole_rows(tile);
        let shared_bytes = fixed_bytes + stages * stage_bytes;
        let spare_columns = (((room - shared_bytes) / p).saturating_sub(padding) / 2 / step * step).min(stageable);
        let (staged_columns, shared_bytes) = match tile.async_store {
            true => (stageable, shared_bytes),
            false if takes_spare && spare_columns >= 64 => (spare_columns, shared_bytes + staging_bytes(spare_columns)),
            false => (0, shared_bytes),
        };
        let shared_bytes = if self.is_large_run(tile) { room } else { shared_bytes };
        Ok(NativeBlock { warpgroups, threads, stages, staged_columns, shared_bytes })
    }

    fn stores_whole_rows(&self, tile: &NativeTile) -> bool {
        let is_plain = self.output_bits == 16 && self.n.is_multiple_of(8) && !self.tile_quantises(tile);
        tile.cluster.split_k() == 1 && is_plain
    }

    fn check(&self, tile: &NativeTile, gpu: &GpuLimits) -> Result<(), Rejection> {
        let (p, q) = tile.sides();
        let rule = Rejection::unless;
        rule(self.has(tile.path, gpu), "this GPU lacks the path, or the path these types")?;
        rule(matches!(p, 64 | 128 | 256), "the side that is cut into slabs must be 64, 128 or 256")?;
        rule((8..=256).contains(&q) && q.is_multiple_of(8), "the other side must be a multiple of 8, up to 256")?;
        rule(tile.block_n.is_multiple_of(if self.gated { 32 } else { 16 }), "columns are stored 16 at a time")?;
        rule(!(self.gated && tile.swap) || p >= 128, "swapped, gate and up take a slab each")?;
        rule(
            self.packing.is_none() || tile.swap && tile.cluster != Cluster::SharedWeights,
            "4-bit weights are unpacked in registers, so the tile is swapped and shares none",
        )?;
        rule(
            (1..=8).contains(&tile.blocks_per_sm) && (1..=1024).contains(&tile.group_m),
            "blocks_per_sm or group_m is out of range",
        )?;
        let hopper_only = tile.async_store || tile.cluster != Cluster::Alone;
        rule(tile.path == NativePath::Wgmma || !hopper_only, "clusters and bulk stores need the wgmma path")?;
        let split = tile.cluster.split_k();
        rule((1..=self.k_tiles().min(8)).contains(&split), "a split needs a K tile for each of at most 8 blocks")?;
        let shares_input = (!self.gathers || self.gathers_runs) && tile.block_m.is_multiple_of(16);
        rule(
            tile.cluster != Cluster::SharedInput || shares_input,
            "a pair shares only contiguous input, in halves of 8 rows",
        )?;
        rule(!tile.async_store || self.stores_whole_rows(tile), "bulk stores take whole 16-bit rows of an unsplit tile")
    }

    /// The blocks to launch.
    pub fn grid(&self, tile: &NativeTile, segments: Segments, gpu: &GpuLimits) -> u32 {
        let tile_rows = tile.cluster_rows();
        let row_tiles = match segments {
            Segments::One(rows) => rows.div_ceil(tile_rows),
            Segments::Two(first, second) => first.div_ceil(tile_rows) + second.div_ceil(tile_rows),
            Segments::Spread { rows, groups, .. } => rows.min(rows / tile_rows + groups),
        };
        let (tiles, cluster) = (row_tiles.saturating_mul(self.column_tiles(tile)), tile.cluster.blocks());
        let resident = gpu.sm_count * tile.blocks_per_sm / cluster;
        cluster * if tile.cluster.split_k() > 1 { tiles } else { tiles.min(resident) }
    }

    fn column_tiles(&self, tile: &NativeTile) -> u32 {
        self.n.div_ceil(self.columns(tile) * if tile.cluster == Cluster::SharedInput { 2 } else { 1 })
    }
}
