//! Where an engine's code for a model departs from what its config and checkpoint say.
//!
//! Some layers run in 16 bits however they are stored: the sparse indexer's keys on vLLM, and on SGLang if their
//! rotation is interleaved; and GLM-5.3's latent attention on vLLM.

use super::{LayerKind, Part, Shape, mlp};
use crate::config::View;
use crate::config::fields::*;
use crate::quant::Scheme;
use crate::{Conventions, Error, Parallel, QuantFormat, Quantization, Scales};

/// The families whose shared expert vLLM leaves whole on each rank when it splits the tokens.
const SEQUENCE_PARALLEL: [&str; 15] = [
    "deepseekv",
    "dots3",
    "glm4moelite",
    "glm5next",
    "glmmoedsa",
    "kimik2",
    "llama4",
    "minicpm5",
    "mistral",
    "nemotronh",
    "openpangu",
    "pangu",
    "qwen35",
    "qwen3next",
    "qwen4exp",
];
/// The families whose dense MLP SGLang splits whatever `--moe-dense-tp-size` says.
const ALWAYS_SPLIT_MLP: [&str; 8] =
    ["gemma4", "hunyuan", "kimilinear", "llama4", "longcat", "nemotronh", "qwen", "step3"];

/// The classes whose attention SGLang splits over all ranks, even under DP attention.
const ALWAYS_SPLIT_ATTENTION: &str = "cohere2moe gemma gemma2 gemma3 gemma4 granite granitemoe grok1 hunyuandensev1 \
    hunyuanmoev1 hyv3 lfm2moe llama mistral mixtral olmoe qwen2";

/// The ranks that a layer's attention is split over.
pub(super) fn attention_ranks(view: View, parallel: Parallel) -> Parallel {
    let is_listed =
        || view.config.class().is_some_and(|class| ALWAYS_SPLIT_ATTENTION.split(' ').any(|one| one == class));
    if parallel.attention().tp() < parallel.tp() && !view.has(KV_RANK) && is_listed() {
        parallel
    } else {
        parallel.attention()
    }
}

/// The ranks that a layer's dense MLP is split over.
pub(super) fn mlp_ranks(view: View, parallel: Parallel, is_moe: bool) -> Parallel {
    let is_whole = parallel.has_whole_mlp() && is_moe && !view.config.is_of(&ALWAYS_SPLIT_MLP);
    if is_whole { Parallel::SINGLE } else { parallel }
}

/// The ranks that a layer's shared expert is split over.
pub(super) fn shared_ranks(view: View, parallel: Parallel) -> Parallel {
    if parallel.is_sequence_parallel() && view.config.is_of(&SEQUENCE_PARALLEL) { Parallel::SINGLE } else { parallel }
}

/// Whether SGLang runs a layer's shared expert as one more routed expert. It decides by the model's class, so this
/// must too.
pub(super) fn sglang_fuses(view: View, scheme: &Scheme, parallel: Parallel) -> Result<bool, Error> {
    let can_fuse = mlp::shared_width(view)? == mlp::expert_width(view)?;
    if let Some(wanted) = view.switch(FUSE_SHARED)? {
        return Ok(wanted && can_fuse);
    }
    let (routed, stored) = (view.size(EXPERTS)?, scheme.of(super::Role::EXPERT, view.index()));
    let does_fuse = match view.config.class().as_deref().unwrap_or_default() {
        "deepseekv3" | "glmmoedsa" => {
            let is_int4 = stored.as_ref().is_some_and(|stored| stored.format == QuantFormat::Int4W4a16);
            let is_counted = routed == 256 || routed == 384 && scheme.method() == "quark";
            is_counted && parallel.ep() == 1 && !(is_int4 && scheme.method() == "compressed-tensors")
        }
        "dots3note" => routed == 256 && parallel.ep() == 1,
        "glm4moe" | "glm4moelite" | "glm4vmoe" | "glm5next" | "glm5nexttext" | "minicpm5" | "minicpm5moe"
        | "minimaxm3sparse" => parallel.ep() == 1,
        "bailingmoev3" | "bailingmoev3vl" => mlp::clamp(view, CLAMP) == mlp::clamp(view, SHARED_CLAMP),
        "qwen3next" => true,
        _ => false,
    };
    Ok(does_fuse && can_fuse && stored == scheme.of(LayerKind::SharedDown.role(), view.index()))
}

/// The format that an engine runs a linear layer in, given the one that it is `stored` in.
pub(super) fn running_format(
    view: View,
    kind: LayerKind,
    stored: Quantization,
    engine: Conventions,
    has_latent_attention: bool,
) -> Result<Option<Quantization>, Error> {
    let config = view.config;
    let is_plain = match (kind, engine) {
        // It is fused with the indexer's head weights, which are 16-bit.
        (LayerKind::IndexK, Conventions::Vllm) => true,
        (LayerKind::IndexK, Conventions::Sglang) => {
            view.is_on(INDEX_INTERLEAVED)? || view.is_on(INDEX_FUSED_ROPE)? || view.is_on(INDEX_KEY_PLAIN)?
        }
        (LayerKind::LatentIn | LayerKind::LatentOut, _) => config.is_of(&["musespark"]),
        (_, Conventions::Vllm) if matches!(kind.role().part, Part::Attention | Part::Indexer) => {
            has_latent_attention && stored.format == QuantFormat::Fp8W8a8 && config.is_of(&["glm5next"])
        }
        (LayerKind::Qkv | LayerKind::O, Conventions::Sglang) => config.is_of(&["gptoss"]),
        _ => false,
    };
    if engine == Conventions::Vllm && stored.block_shape() == Some([32, 32]) && config.is_of(&["deepseekv4"]) {
        return Ok(Some(Quantization::new(QuantFormat::Other("mxfp8".into()), Scales::Group(32))));
    }
    Ok((!is_plain).then_some(stored))
}

/// Refuses a rank's part of a `whole` weight if it ends inside a scale block that the engine will not divide.
pub(super) fn check_blocks(
    view: View,
    (kind, slices, k): &Shape,
    whole: &Shape,
    [block_n, block_k]: [u32; 2],
    engine: Conventions,
) -> Result<(), Error> {
    let is_unchecked = match (engine, kind.role().part) {
        (Conventions::Vllm, _) => slices.len() > 1,
        (Conventions::Sglang, Part::Shared) => view.config.is_of(&["bailingmoev3"]),
        (Conventions::Sglang, _) => *kind == LayerKind::Qkv && view.config.is_of(&["mimov2"]),
    };
    let is_cut = |part: u64, whole: u64, block: u32| part != whole && !part.is_multiple_of(block.into());
    // A slice that is narrower than a block even when whole is in no checkpoint's blocks.
    let mut outputs = slices.iter().zip(&whole.1).filter(|&(_, &whole)| whole > block_n.into());
    let cut = match outputs.find(|&(&part, &whole)| is_cut(part, whole, block_n)) {
        Some((&part, _)) => Some((part, "outputs")),
        None => is_cut(*k, whole.2, block_k).then_some((*k, "inputs")),
    };
    let Some((size, side)) = cut.filter(|_| !is_unchecked) else { return Ok(()) };
    let remedy = match (kind.role().part, engine) {
        (Part::Mlp, Conventions::Sglang) => "use a smaller --tp-size, or --moe-dense-tp-size 1",
        _ => "use a smaller --tp-size",
    };
    Err(Error::Layout(format!(
        "a rank's {size} {side} of {kind} are no whole scale blocks of {block_n}x{block_k}, so the engine refuses to \
         load it; {remedy}"
    )))
}
