//! The routed experts of one rank, as each engine lays them out.

use std::collections::BTreeMap;

use super::stack::Stack;
use super::{Places, Role, habits, hidden, mlp, note_place};
use crate::QuantFormat::{Int4W4a16, Int8W8a16};
use crate::config::fields::*;
use crate::config::{Config, View};
use crate::parallel::divide;
use crate::quant::{Cut, Scheme};
use crate::{Conventions, Error, Parallel, Quantization, Scales};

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
    /// An expert's intermediate size on this rank, in weights however they are packed, with the engine's padding.
    pub width: u32,
    /// The experts' input and output width.
    pub hidden: u32,
    /// Whether the first product is `2 * width` wide, for a gate, and not `width`.
    pub gated: bool,
    /// What follows the first product, such as `silu`, `clamped silu`, `gelu_tanh` or `swigluoai`.
    pub activation: String,
    /// Whether the products add a bias.
    pub bias: bool,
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
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Experts {
    routed: u64,
    top_k: u64,
    width: u64,
    hidden: u64,
    gated: bool,
    activation: String,
    bias: bool,
    is_fused: bool,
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
    let mut places: BTreeMap<Experts, Places> = BTreeMap::new();
    for (view, _) in stack.layers().filter(|(_, layer)| layer.experts) {
        let mut experts = Experts::read(view)?;
        experts.is_fused = conventions == Conventions::Sglang && habits::sglang_fuses(view, scheme, parallel)?;
        if conventions == Conventions::Vllm && parallel.tp() > 1 && parallel.ep() == 1 {
            let least = view.count(LEAST_EXPERT_WIDTH)?.unwrap_or(0);
            experts.width = experts.width.max(least * u64::from(parallel.tp()));
        }
        note_place(places.entry(experts).or_default(), scheme.of(Role::EXPERT, view.index()), view.index(), 1);
    }

    let (mut layers, shards) = (Vec::new(), parallel.expert_shards());
    for (experts, (quantization, places)) in places.iter().flat_map(|(key, all)| all.iter().map(move |one| (key, one)))
    {
        let fused = u64::from(experts.is_fused);
        let width =
            divide(experts.width, "columns of an expert's intermediate size", shards, "--tp-size or --ep-size")?;
        let mut part = Shard {
            width: whole.narrow(width, "the expert width")?,
            hidden: whole.narrow(experts.hidden, "the hidden size")?,
            shards,
            blocks: None,
        };
        match (quantization.as_ref().map(|stored| (&stored.format, stored.scales)), scheme.cut()) {
            (Some((_, Scales::Block(block))), cut) => {
                let has_tail = conventions == Conventions::Sglang && config.is_of(&["bailingmoev3"]);
                let is_pure_tp = parallel.ep() == 1 && !experts.bias;
                part = if has_tail && is_pure_tp && cut == Cut::Refine {
                    Shard { blocks: Some([block; 2]), ..part }
                } else {
                    part.in_blocks(block, cut, conventions, is_pure_tp)?
                };
            }
            (Some((Int4W4a16 | Int8W8a16, Scales::Group(group))), Cut::Refuse) if !part.width.is_multiple_of(group) => {
                return Err(part.misfit(&format!("groups of {group}")));
            }
            _ => {}
        }
        for (local, groups) in deal(experts.routed, parallel, conventions)? {
            layers.push(MoeLayer {
                local_experts: whole.narrow(local + fused, "the number of experts")?,
                global_experts: whole.narrow(experts.routed + fused, "the number of experts")?,
                top_k: whole.narrow(experts.top_k + fused, "top-k")?,
                fused_shared: experts.is_fused.into(),
                width: part.width,
                hidden: part.hidden,
                gated: experts.gated,
                activation: experts.activation.clone(),
                bias: experts.bias,
                renormalize: experts.renormalize,
                quantization: quantization.clone(),
                block_shape: part.blocks.map(|[up, _]| up),
                down_block_shape: part.blocks.map(|[_, down]| down),
                ranks: groups * (parallel.ranks() / parallel.ep()),
                count: stack.count(places),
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
            hidden: view.nonzero(LATENT)?.map_or_else(|| hidden(view), Ok)?,
            gated: mlp::is_gated(view)?,
            activation: mlp::expert_activation(view)?,
            bias: view.is_on(EXPERT_BIAS)?,
            is_fused: false,
            renormalize: view.switch(RENORMALIZE)?.unwrap_or(true),
        })
    }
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

/// One rank's part of an expert.
#[derive(Clone, Copy)]
struct Shard {
    width: u32,
    hidden: u32,
    /// The ranks that the expert is split over.
    shards: u32,
    /// The scale blocks of the two products.
    blocks: Option<[[u32; 2]; 2]>,
}

impl Shard {
    /// The same part of an expert that has scale blocks of `[n, k]`, as an engine loads it.
    fn in_blocks(self, [n, k]: [u32; 2], cut: Cut, conventions: Conventions, is_pure_tp: bool) -> Result<Self, Error> {
        let Self { width, hidden, shards, .. } = self;
        let with = |blocks| Self { blocks: Some(blocks), ..self };
        let padded = Self { width: width.next_multiple_of(n), hidden: hidden.next_multiple_of(n), ..with([[n, k]; 2]) };
        if cut == Cut::Pad {
            return Ok(padded);
        }
        if width.is_multiple_of(n) && (shards == 1 || width.is_multiple_of(k)) {
            return Ok(with([[n, k]; 2]));
        }
        let is_blocks = |size: u32| size.is_multiple_of(n) && size.is_multiple_of(k);
        let is_aligned = is_blocks(width.saturating_mul(shards)) && is_blocks(hidden);
        let fitted = match conventions {
            _ if cut == Cut::Refuse => None,
            Conventions::Vllm => match [n, k, hidden].into_iter().fold(width, gcd) {
                side @ MIN_BLOCK.. => Some(with([[side; 2]; 2])),
                _ => (n == k && is_aligned && is_pure_tp).then_some(padded),
            },
            Conventions::Sglang => {
                (is_aligned && gcd(k, width) >= MIN_BLOCK).then(|| with([[gcd(n, width), k], [n, gcd(k, width)]]))
            }
        };
        fitted.ok_or_else(|| self.misfit(&format!("blocks of {n}x{k}")))
    }

    fn misfit(self, scales: &str) -> Error {
        Error::Layout(format!(
            "an expert's {} columns on each rank do not fit scale {scales}; use a smaller --tp-size or a larger --ep-size",
            self.width
        ))
    }
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}
