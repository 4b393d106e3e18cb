//! The kernels around the products: `kernels/moe/route.cu` and `kernels/moe/sum.cu`.

use tiletune_launch::Source;
use tiletune_launch::native::{Build, QUANTISER_OR_ELSE, Quantise, TYPES};
use tiletune_space::Rejection;

use super::product::{KEPT_PART, Product};
use crate::Layer;

const ROUTE_THREADS: u32 = 1024;
const SUM_THREADS: u32 = 64;
/// If the down product's output is kept in L2 and takes this part of it or more, the sum drops it from there. Beside so
/// many written lines, weights come slower.
const DISCARDED_PART: f64 = 0.1;
/// Every routing block reads the counts of all the others, so there are few.
pub const MOST_CHUNKS: u32 = 64;
/// As in `kernels/moe/spare.cuh`.
const MOST_TURNS: u32 = 4;
/// What memory can bring between the first token's choice and the up product's first load, and the SMs that it takes.
const FETCHED_BYTES: u64 = 8 << 20;
const FETCHING_BLOCKS: u32 = 32;

pub fn supported(layer: &Layer) -> Result<(), Rejection> {
    let reason = if layer.experts == 0 || layer.experts > layer.global_experts || layer.global_experts > ROUTE_THREADS {
        "a rank must have from 1 to all of at most 1024 experts"
    } else if !(1..=layer.global_experts.min(32)).contains(&layer.top_k) {
        "top-k must be from 1 to 32, and no more than the experts"
    } else if layer.fused_shared >= layer.top_k || layer.fused_shared > layer.experts {
        "shared experts must be on this rank, and leave a choice to the router"
    } else {
        return Ok(());
    };
    Err(Rejection::new(reason))
}

const ROUTE: Source = Source::cuda(&[
    TYPES,
    QUANTISER_OR_ELSE,
    "#endif\n",
    include_str!("../../kernels/moe/choose.cuh"),
    include_str!("../../kernels/moe/spare.cuh"),
    include_str!("../../kernels/moe/route.cu"),
]);

/// With a `quantise`, it can also quantise the layer's input.
pub fn route(layer: &Layer, quantise: Option<Quantise>) -> (Source, Build) {
    let mut build = quantise.map_or_else(|| Build::new("", 0).define_type("INPUT", layer.dtype), |own| own.build());
    (build.symbol, build.threads) = ("route", ROUTE_THREADS);
    let build = build
        .define("EXPERTS", layer.experts)
        .define("ALL_EXPERTS", layer.global_experts)
        .define("TOP_K", layer.top_k)
        .define("RENORMALISE", layer.renormalise)
        .define("MOST_CHUNKS", MOST_CHUNKS);
    (ROUTE, build)
}

/// What the spare blocks of one routing launch do: see `kernels/moe/spare.cuh`.
#[derive(Default)]
pub struct Spare {
    pub quantising_blocks: u32,
    pub quantising_turns: u32,
    pub fetching_blocks: u32,
    /// An expert's gate and up weights, in units of 16 bytes.
    pub expert_units: u32,
    /// The bytes that each lane fetches.
    pub piece: u32,
}

impl Spare {
    /// For the launch that sorts. A batch of several chunks would push the fetched weights out of L2 before their turn.
    pub fn new(up: &Product, tokens: u32) -> Self {
        let mut spare = Self::default();
        if let Some(quantise) = up.quantise() {
            let blocks = quantise.threads(tokens).div_ceil(ROUTE_THREADS.into()) as u32;
            spare.quantising_turns = (blocks / up.gpu.sm_count).clamp(1, MOST_TURNS);
            spare.quantising_blocks = blocks.div_ceil(spare.quantising_turns);
        }
        if chunk(tokens) == tokens && up.gpu.compute_capability == (9, 0) {
            let (top_k, expert_bytes) = (up.layer.top_k, up.expert_bytes());
            let blocks = FETCHING_BLOCKS.next_multiple_of(top_k);
            let bytes = FETCHED_BYTES.min(u64::from(top_k) * expert_bytes);
            spare.piece = (bytes / u64::from(32 * blocks)) as u32 / 128 * 128;
            spare.expert_units = u32::try_from(expert_bytes / 16).unwrap_or(0);
            spare.fetching_blocks = if spare.piece > 0 { blocks } else { 0 };
        }
        spare
    }
}

/// The tokens of one routing block. A warp takes a token at a time, and a second turn costs less than a second launch.
pub fn chunk(tokens: u32) -> u32 {
    let warps = ROUTE_THREADS / 32;
    if tokens <= 2 * warps { tokens } else { tokens.div_ceil(MOST_CHUNKS).max(warps) }
}

pub fn sum(layer: &Layer) -> (Source, Build) {
    let build = Build::new("sum", SUM_THREADS).define("HIDDEN", layer.hidden).define("TOP_K", layer.top_k);
    (Source::cuda(&[TYPES, include_str!("../../kernels/moe/sum.cu")]), build.define_type("INPUT", layer.dtype))
}

pub fn sum_blocks(layer: &Layer, tokens: u32) -> u32 {
    (u64::from(tokens) * u64::from(layer.hidden / 8)).div_ceil(SUM_THREADS.into()) as u32
}

/// `partial` is the address of the down product's output.
pub fn sum_discards(down: &Product, tokens: u32, partial: u64) -> bool {
    let has_whole_lines = partial.is_multiple_of(128) && down.layer.hidden.is_multiple_of(64);
    has_whole_lines && (DISCARDED_PART..=KEPT_PART).contains(&down.output_part_of_l2(tokens))
}

#[cfg(test)]
mod tests {
    use tiletune_space::GpuLimits;

    use super::*;
    use crate::{Scaling, Weights};

    fn spare(layer: &Layer, tokens: u32) -> Spare {
        Spare::new(&Product::new(layer, false, &GpuLimits::h100(), None).unwrap(), tokens)
    }

    #[test]
    fn a_small_batch_fetches_within_each_chosen_expert() {
        let large = spare(&Layer::new(128, 8, 2048, 768), 64);
        assert_eq!((large.fetching_blocks, large.piece, large.expert_units), (32, 8192, 2 * 768 * 2048 * 2 / 16));
        let small = spare(&Layer::new(70, 6, 200, 72), 1);
        assert_eq!((small.fetching_blocks, small.piece, small.expert_units), (36, 256, 2 * 72 * 200 * 2 / 16));
        assert_eq!(spare(&Layer::new(4, 1, 8, 8), 1).fetching_blocks, 0);
        assert_eq!(spare(&Layer::new(128, 8, 2048, 768), 65).fetching_blocks, 0);
    }

    #[test]
    fn the_quantising_blocks_cover_the_input() {
        let layer = Layer { weights: Weights::Fp8(Scaling::Block([128, 128])), ..Layer::new(256, 8, 7168, 256) };
        let shares = [1, 400, 4097].map(|tokens| spare(&layer, tokens));
        assert_eq!(shares.map(|own| (own.quantising_blocks, own.quantising_turns)), [(1, 1), (175, 2), (897, 4)]);
    }
}
