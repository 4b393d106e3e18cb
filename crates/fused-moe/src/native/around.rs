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

pub fn quantising_blocks(quantise: Quantise, tokens: u32) -> u32 {
    quantise.threads(tokens).div_ceil(ROUTE_THREADS.into()) as u32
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
