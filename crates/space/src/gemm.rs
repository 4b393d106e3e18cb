//! A tiled matrix product as Triton compiles it: what cannot run, and how long the rest should take.
//!
//! The model holds no table of shapes or winners. Its constants are data-sheet figures and round numbers, some of them
//! chosen with the recorded times in view, and it has been checked on the H100 only.

mod block;
mod time;
mod traffic;

use crate::{Estimate, GemmTile, GpuLimits, Rejection};
use block::Block;

/// One launch of `C[rows, n] = A[rows, k] x B[n, k]^T`, described for the cost model.
///
/// ```
/// use tiletune_space::{Gemm, GemmTile, GpuLimits};
///
/// let (gemm, gpu) = (Gemm::new(4096, 4096, 4096, 16, 16), GpuLimits::h100());
/// let us = |tile| gemm.estimate(&tile, &gpu).us();
/// assert!(us(GemmTile::new(128, 256, 64, 8, 8, 3)) < us(GemmTile::new(16, 32, 64, 8, 4, 3)));
/// assert!(gemm.fits(&GemmTile::new(256, 256, 256, 8, 8, 4), &gpu).is_err());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gemm {
    rows: u32,
    n: u32,
    k: u32,
    a_bits: u32,
    b_bits: u32,
    weights: Weights,
    extra_rows: u32,
    block_scaled: bool,
    swapped: bool,
    split_k: u32,
    accumulates: bool,
}

/// Which weight matrix a row meets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Weights {
    Single,
    Groups(u32),
    Segments(u32),
}

impl Gemm {
    /// A dense product whose operands have elements of `a_bits` and `b_bits`.
    pub fn new(rows: u32, n: u32, k: u32, a_bits: u32, b_bits: u32) -> Self {
        Self {
            rows: rows.max(1),
            n: n.max(1),
            k: k.max(1),
            a_bits: a_bits.max(1),
            b_bits: b_bits.max(1),
            weights: Weights::Single,
            extra_rows: 0,
            block_scaled: false,
            swapped: false,
            split_k: 1,
            accumulates: false,
        }
    }

    /// The rows are spread at random over `count` weight matrices, and each group is padded to whole tiles, as in a
    /// mixture of experts.
    #[must_use]
    pub fn groups(self, count: u32) -> Self {
        Self { weights: Weights::Groups(count.max(1)), ..self }
    }

    /// The rows come cut into whole tiles, which share `weights` weight matrices, as in LoRA.
    #[must_use]
    pub fn segments(self, weights: u32) -> Self {
        Self { weights: Weights::Segments(weights.max(1)), ..self }
    }

    /// Besides `rows`, a small group of `n` rows has a weight matrix of its own, as MoT's text tokens do.
    #[must_use]
    pub fn extra_rows(self, n: u32) -> Self {
        Self { extra_rows: n, ..self }
    }

    /// Each K tile's product is scaled before it is added, which takes a second accumulator.
    #[must_use]
    pub fn block_scaled(self, block_scaled: bool) -> Self {
        Self { block_scaled, ..self }
    }

    /// The kernel computes the transposed tile, so that `block_n` is the tensor cores' row dimension.
    #[must_use]
    pub fn swapped(self, swapped: bool) -> Self {
        Self { swapped, ..self }
    }

    /// K is divided among `parts` blocks, whose partial sums a second pass adds.
    #[must_use]
    pub fn split_k(self, parts: u32) -> Self {
        Self { split_k: parts.max(1), ..self }
    }

    /// The product is added to the output, which is therefore read too.
    #[must_use]
    pub fn accumulates(self, accumulates: bool) -> Self {
        Self { accumulates, ..self }
    }

    /// Whether `tile` might run on `gpu`. A tile that passes can still fail to compile or launch.
    ///
    /// # Errors
    /// Why the tile surely cannot run.
    pub fn fits(&self, tile: &GemmTile, gpu: &GpuLimits) -> Result<(), Rejection> {
        if ![tile.block_m, tile.block_n, tile.block_k, tile.warps].iter().all(|size| size.is_power_of_two()) {
            return Err(Rejection::new("block sizes and warps must be powers of two"));
        }
        if tile.group_m == 0 {
            return Err(Rejection::new("a group needs at least one row tile"));
        }
        if tile.warps > block::MAX_WARPS {
            return Err(Rejection::new("a block cannot have more than 32 warps"));
        }
        if block::least_shared_bytes(self, tile, gpu) > f64::from(gpu.shared_bytes_per_block) {
            return Err(Rejection::new("the pipeline needs more shared memory than a block can have"));
        }
        Ok(())
    }

    /// Predicts the time of one launch whose weights come from memory.
    pub fn estimate(&self, tile: &GemmTile, gpu: &GpuLimits) -> Estimate {
        if [tile.block_m, tile.block_n, tile.block_k, tile.warps].contains(&0) {
            return Estimate::new(f64::INFINITY);
        }
        time::estimate(self, tile, &Block::new(self, tile, gpu), gpu)
    }
}
