//! tiletune's own kernels, in `kernels/lora/`, and what the two share.
//!
//! Both join the segments of an adapter before they cut tiles, so the chunk size hardly matters to them, and their
//! tables are keyed by tokens.

mod expand;
mod shrink;

pub use expand::{ExpandTile, NativeExpand};
pub use shrink::NativeShrink;
use tiletune_launch::native::{Build, Value};
use tiletune_launch::{Dtype, Tensor};
use tiletune_space::{GpuLimits, Rejection};
use tiletune_tunecfg::FileName;

use crate::batch::ADAPTERS;
use crate::data::Data;
use crate::{CHUNK_SIZES, Lora, LoraKernel};

const RUNS: &str = include_str!("../../kernels/lora/runs.cuh");

/// The tokens that a table covers.
const STANDARD_TOKENS: [u32; 14] = [1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 30720];
/// Every block keeps 16 bytes of shared memory for each slot of the pool.
const MOST_SLOTS: u32 = 1024;

/// A batch as SGLang's backend describes it. The lists are on the device, and hold 32-bit integers.
///
/// Tokens are grouped by adapter, so that the segments of one slot are neighbours. A segment may have any length, and
/// empty ones may stand anywhere and name any slot. A kernel that finds a slot in two places, or outside the pool,
/// traps.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Segments<P> {
    /// The tokens, or a bound on them. It picks the tile and the grid.
    pub tokens: u32,
    /// The segments.
    pub count: u32,
    /// `seg_indptr`: `[count + 1]` ascending grouped positions, at which segments start and end.
    pub bounds: P,
    /// `weight_indices`: `[count]`, each segment's slot in the pool.
    pub slots: P,
    /// `lora_ranks`: each slot's rank. The tokens of a slot of rank 0 are skipped.
    pub ranks: P,
    /// The row at each grouped position.
    pub permutation: P,
}

/// The device memory of one launch. Matrices are row-major, and start at multiples of 16 bytes.
///
/// With S slices and a pool of rank R, shrink's output is expand's input: `[tokens, S * R]`. The row of a token whose
/// adapter has rank r holds S parts of r, packed together, and then values with no meaning.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operands<P> {
    /// For shrink, `[tokens, input width]`.
    pub input: P,
    /// `[slots, S * R, input width]` for shrink, and `[slots, output width, R]` for expand. What lies beyond an
    /// adapter's rank has no effect.
    pub weights: P,
    /// For expand, `[tokens, output width]`, which is added to.
    pub output: P,
    /// Expand only: the elements from one row of `output` to the next, if not its width. A multiple of 8.
    pub output_stride: Option<u32>,
    /// Expand only: an fp32 factor for each slot.
    pub scalings: Option<P>,
    /// Which token takes which adapter.
    pub segments: Segments<P>,
}

impl<P> Segments<P> {
    /// `count` segments over `tokens` tokens.
    pub fn new(tokens: u32, count: u32, [bounds, slots]: [P; 2], ranks: P, permutation: P) -> Self {
        Self { tokens, count, bounds, slots, ranks, permutation }
    }

    /// The last arguments of both kernels.
    fn values(self) -> [Value<P>; 5] {
        let [bounds, slots, ranks, permutation] =
            [self.bounds, self.slots, self.ranks, self.permutation].map(Value::Pointer);
        [bounds, slots, ranks, permutation, Value::Int(self.count)]
    }
}

impl<P> Operands<P> {
    /// For shrink.
    pub fn shrink(input: P, weights: P, output: P, segments: Segments<P>) -> Self {
        Self { input, weights, output, output_stride: None, scalings: None, segments }
    }

    /// For expand, onto a contiguous output.
    pub fn expand(input: P, weights: P, output: P, scalings: P, segments: Segments<P>) -> Self {
        Self { scalings: Some(scalings), ..Self::shrink(input, weights, output, segments) }
    }
}

/// A layer and its adapter pool on one kind of GPU.
#[derive(Clone, Debug)]
pub(crate) struct Pool {
    pub layer: Lora,
    pub slots: u32,
    gpu: GpuLimits,
    /// How the timed batch is cut.
    chunk_size: u32,
}

impl Pool {
    pub fn new(layer: Lora, slots: u32, gpu: &GpuLimits) -> Result<Self, Rejection> {
        let total = layer.slices.iter().map(|&width| u64::from(width)).sum::<u64>();
        Rejection::unless(gpu.compute_capability.0 >= 8, "the native kernels need SM 8.0 or later")?;
        Rejection::unless(matches!(layer.dtype, Dtype::Bf16 | Dtype::F16), "LoRA takes bfloat16 or float16")?;
        Rejection::unless((1..=MOST_SLOTS).contains(&slots), "a pool has from 1 to 1024 slots")?;
        Rejection::unless((1..=4096).contains(&layer.rank), "a pool's rank is from 1 to 4096")?;
        Rejection::unless(
            (1..=64).contains(&layer.slices.len()) && total < 1 << 30,
            "a layer has 1 to 64 slices, under 2^30 wide in all",
        )?;
        Ok(Self { layer, slots, gpu: gpu.clone(), chunk_size: CHUNK_SIZES[0] })
    }

    /// The pool of the timed batches.
    fn timed(kernel: LoraKernel, layer: Lora, chunk_size: u32, gpu: &GpuLimits) -> Result<Self, Rejection> {
        Rejection::unless(chunk_size > 0, "a chunk holds at least one token")?;
        Ok(Self { chunk_size, ..Self::new(Lora { kernel, ..layer }, ADAPTERS + 1, gpu)? })
    }

    fn define(&self, build: Build) -> Build {
        build.define("SLOTS", self.slots).define("RANK", self.layer.rank)
    }

    /// The size of `Runs`, as it takes room from a block.
    fn shared_bytes(&self) -> u32 {
        (16 * self.slots + 4).next_multiple_of(1024)
    }

    /// The most runs that a batch can have.
    fn most_runs<P>(&self, segments: &Segments<P>) -> u32 {
        self.slots.min(segments.count)
    }

    fn data(&self, tokens: u32) -> Data {
        Data::new(&self.layer, self.layer.batch(tokens, self.chunk_size))
    }

    fn file_name(&self) -> FileName {
        let Lora { kernel, rank, dtype, ref slices, .. } = self.layer;
        let tags = [self.layer.wide().to_string(), rank.to_string(), slices.len().to_string(), dtype.name().to_owned()];
        FileName::native(&format!("lora-{kernel}"), ["K", "R", "S", "dtype"].into_iter().zip(tags))
    }
}

fn operands(data: &Data, tokens: u32) -> Operands<&Tensor> {
    let segments = Segments::new(tokens, data.segments, [&data.bounds, &data.slots], &data.ranks, &data.permutation);
    Operands::expand(data.x.values(), data.weights.values(), &data.output, &data.scalings, segments)
}

#[cfg(test)]
mod tests {
    use tiletune_launch::{Kernel, Target};
    use tiletune_tunecfg::Layout;

    use super::*;

    fn assert_defaults_run<K: Kernel + Layout>(kernel: &K, gpu: &GpuLimits) {
        let space = kernel.space(&Target::new(gpu.clone()));
        for tokens in STANDARD_TOKENS {
            let point = space.point(&kernel.default_entry(tokens).to_typed().unwrap());
            assert!(space.predict(&point, tokens).unwrap().unwrap().us().is_finite(), "{point} at {tokens}");
        }
    }

    #[test]
    fn the_default_tiles_run_for_any_rank_and_pool() {
        let mut small = GpuLimits::h100();
        (small.compute_capability, small.shared_bytes_per_block, small.shared_bytes_per_sm) =
            ((8, 6), 99 << 10, 100 << 10);
        for gpu in [GpuLimits::h100(), small] {
            for (rank, slots) in [(1, 1), (16, 4), (20, MOST_SLOTS), (64, 64), (128, 9), (4096, MOST_SLOTS)] {
                let pool = |kernel| Pool::new(Lora::new(kernel, 1032, vec![264, 8, 8], rank), slots, &gpu).unwrap();
                assert_defaults_run(&NativeShrink::of(pool(LoraKernel::Shrink), None).unwrap(), &gpu);
                assert_defaults_run(&NativeExpand::of(pool(LoraKernel::Expand)).unwrap(), &gpu);
            }
        }
    }

    #[test]
    fn a_layer_that_cannot_run_is_refused_with_the_reason() {
        let (gpu, layer) = (GpuLimits::h100(), Lora::new(LoraKernel::Shrink, 100, vec![64, 12], 8));
        assert!(NativeShrink::new(layer.clone(), 16, &gpu, None).unwrap_err().to_string().contains("multiple of 8"));
        assert!(NativeExpand::new(layer.clone(), 16, &gpu).unwrap_err().to_string().contains("multiple of 8"));
        assert!(Pool::new(layer, MOST_SLOTS + 1, &gpu).unwrap_err().to_string().contains("slots"));
    }
}
