//! The routed experts of one rank, as each engine lays them out.

use std::collections::BTreeMap;

use super::stack::Stack;
use super::{LayerKind, hidden, mlp};
use crate::config::fields::*;
use crate::config::{Config, View};
use crate::parallel::divide;
use crate::quant::Scheme;
use crate::{Conventions, Error, Parallel, QuantFormat, Quantization, Scales};

/// What checkpoints call an expert's down projection, within a decoder layer.
const MODULE_PATHS: &[&str] = &[
    "mlp.experts.0.down_proj",
    "block_sparse_moe.experts.0.w2",
    "feed_forward.experts.0.down_proj",
    "mixer.experts.0.down_proj",
];
/// FP8 tensor cores take 32 values along K at a time, so neither engine refines a scale block below that.
const MIN_BLOCK: u32 = 32;

/// One rank's part of a mixture-of-experts layer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MoeLayer {
    /// The experts that this rank holds, fused shared ones included.
    pub local_experts: u32,
    /// The experts on all ranks together, fused shared ones included. Tokens choose among all the routed ones.
    pub global_experts: u32,
    /// The experts that each token visits, fused shared ones included.
    pub top_k: u32,
    /// The shared experts that run as extra experts, on every rank and for every token.
    pub fused_shared: u32,
    /// An expert's intermediate size on this rank, in weights however they are packed.
    pub width: u32,
    /// The experts' input and output width.
    pub hidden: u32,
    /// Whether the first product is `2 * width` wide, for a gate, and not `width`.
    pub gated: bool,
    /// Whether a token's router weights are scaled to sum to 1.
    pub renormalize: bool,
    /// How the experts' weights are stored in the checkpoint.
    pub quantization: Option<Quantization>,
    /// The first product's scale block, `[n, k]`, after any split by TP; `None` unless scales are by block.
    pub block_shape: Option<[u32; 2]>,
    /// The second product's scale block. It differs from the first's only where SGLang splits blocks, and even
    /// then SGLang looks up both products' configs by the first's.
    pub down_block_shape: Option<[u32; 2]>,
    /// How many of the ranks hold this shape.
    pub ranks: u32,
    /// How many such layers the model has, if the number of layers is known.
    pub count: Option<u32>,
}

/// A layer's experts before they are split.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Experts {
    routed: u64,
    top_k: u64,
    width: u64,
    shared_width: u64,
    hidden: u64,
    gated: bool,
    renormalize: bool,
}

pub(crate) fn moe_layers(
    config: &Config,
    scheme: &Scheme,
    parallel: Parallel,
    conventions: Conventions,
) -> Result<Vec<MoeLayer>, Error> {
    let whole = config.whole();
    let stack = Stack::read(config)?;
    let mut places: BTreeMap<Experts, Vec<usize>> = BTreeMap::new();
    for (index, (view, _)) in stack.layers().enumerate().filter(|(_, (_, layer))| layer.experts) {
        places.entry(Experts::read(view)?).or_default().push(index);
    }

    let mut layers = Vec::new();
    for (experts, places) in places {
        let mut quantization = scheme.of(MODULE_PATHS, &places);
        if quantization.is_some() && whole.text(EXPERT_DTYPE)? == Some("fp4") && !scheme.is_forced() {
            quantization = Some(Quantization::new(QuantFormat::Other("mxfp4".into()), Scales::Group(32)));
        }
        let is_stored_alike = quantization == scheme.of(LayerKind::SharedDown.module_paths(), &places);
        let fuses = conventions == Conventions::Sglang && sglang_fuses(whole, experts, is_stored_alike, parallel)?;
        let fused = u64::from(fuses);

        let shards = parallel.tp() / parallel.ep();
        let width =
            divide(experts.width, "columns of an expert's intermediate size", shards, "--tp-size or --ep-size")?;
        let (width, hidden) =
            (whole.narrow(width, "the expert width")?, whole.narrow(experts.hidden, "the hidden size")?);
        let blocks = match quantization.as_ref().and_then(Quantization::block_shape) {
            Some(block) => Some(split_blocks(block, width, hidden, shards, conventions)?),
            None => None,
        };
        for (local, groups) in deal(experts.routed, parallel, conventions)? {
            layers.push(MoeLayer {
                local_experts: whole.narrow(local + fused, "the number of experts")?,
                global_experts: whole.narrow(experts.routed + fused, "the number of experts")?,
                top_k: whole.narrow(experts.top_k + fused, "top-k")?,
                fused_shared: fuses.into(),
                width,
                hidden,
                gated: experts.gated,
                renormalize: experts.renormalize,
                quantization: quantization.clone(),
                block_shape: blocks.map(|[up, _]| up),
                down_block_shape: blocks.map(|[_, down]| down),
                ranks: groups * shards,
                count: stack.count(&places),
            });
        }
    }
    Ok(layers)
}

impl Experts {
    fn read(view: View) -> Result<Self, Error> {
        let (routed, top_k) = (view.size(EXPERTS)?, view.size(TOP_K)?);
        if top_k > routed {
            return Err(view.reject(TOP_K, &format!("at most the {routed} experts")));
        }
        Ok(Self {
            routed,
            top_k,
            width: mlp::expert_width(view)?,
            shared_width: mlp::shared_width(view)?,
            hidden: view.nonzero(LATENT)?.map_or_else(|| hidden(view), Ok)?,
            gated: mlp::is_gated(view)?,
            renormalize: view.switch(RENORMALIZE)?.unwrap_or(true),
        })
    }
}

/// Whether SGLang runs the shared expert as one more routed expert. It decides by the model's class, so this must too.
fn sglang_fuses(view: View, experts: Experts, is_stored_alike: bool, parallel: Parallel) -> Result<bool, Error> {
    let can_fuse = experts.shared_width == experts.width;
    if let Some(wanted) = view.switch(FUSE_SHARED)? {
        return Ok(wanted && can_fuse);
    }
    let does_fuse = match view.config.class().as_deref().unwrap_or_default() {
        "deepseekv3" | "glmmoedsa" => experts.routed == 256 && parallel.ep() == 1,
        "glm4moe" | "glm4moelite" | "glm4vmoe" | "minimaxm3sparse" => parallel.ep() == 1,
        "qwen3next" | "bailingmoev3" => true,
        _ => false,
    };
    Ok(does_fuse && can_fuse && is_stored_alike)
}

/// Each number of routed experts that a rank can hold, with how many of the EP groups hold that many.
fn deal(routed: u64, parallel: Parallel, conventions: Conventions) -> Result<Vec<(u64, u32)>, Error> {
    let ep = parallel.ep();
    let (each, left_over) = (routed / u64::from(ep), (routed % u64::from(ep)) as u32);
    if conventions == Conventions::Vllm && each > 0 && left_over > 0 {
        return Ok(vec![(each + 1, left_over), (each, ep - left_over)]);
    }
    Ok(vec![(divide(routed, "experts", ep, "--ep-size")?, ep)])
}

/// The scale blocks of the two products. Where TP cuts through a block, each scale is repeated over smaller ones.
fn split_blocks(
    [n, k]: [u32; 2],
    width: u32,
    hidden: u32,
    shards: u32,
    conventions: Conventions,
) -> Result<[[u32; 2]; 2], Error> {
    if width.is_multiple_of(n) && (shards == 1 || width.is_multiple_of(k)) {
        return Ok([[n, k]; 2]);
    }
    let refined = match conventions {
        Conventions::Vllm => Some([[[n, k, hidden].into_iter().fold(width, gcd); 2]; 2]),
        Conventions::Sglang => {
            let is_whole_blocks = |size: u32| size.is_multiple_of(n) && size.is_multiple_of(k);
            let fits = is_whole_blocks(width * shards) && is_whole_blocks(hidden);
            fits.then(|| [[gcd(n, width), k], [n, gcd(k, width)]])
        }
    };
    refined.filter(|[_, down]| down[1] >= MIN_BLOCK).ok_or_else(|| {
        Error::Layout(format!(
            "an expert's {width} columns on each rank do not fit scale blocks of {n}x{k}; \
             use a smaller --tp-size or a larger --ep-size"
        ))
    })
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}
