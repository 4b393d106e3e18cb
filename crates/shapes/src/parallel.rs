//! How a model is split across ranks.

use crate::Error;

/// A parallel layout, spelt as in SGLang.
///
/// There are `tp` ranks, and each holds a `tp`th of every dense layer. The experts are dealt out to `ep` groups of
/// ranks, and each expert is split over the `tp / ep` ranks of its group. So `tp = ep` gives every rank whole experts.
/// Data parallelism changes that in the ways that the other constructors describe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Parallel {
    tp: u32,
    ep: u32,
    replicas: u32,
    attention_dp: u32,
    expert_dp: u32,
    has_whole_mlp: bool,
}

impl Parallel {
    /// One rank that holds the whole model.
    pub const SINGLE: Self = Self { tp: 1, ep: 1, replicas: 1, attention_dp: 1, expert_dp: 1, has_whole_mlp: false };

    /// The layout for `--tp-size` and `--ep-size`. Both are at least 1, and `ep` divides `tp`.
    pub fn new(tp: u32, ep: u32) -> Result<Self, Error> {
        Self::replicated(tp, 1, ep)
    }

    /// vLLM's data parallelism: `dp` replicas of `tp` ranks each, which hold one set of experts between them.
    /// `ep` divides `tp * dp`.
    pub fn replicated(tp: u32, dp: u32, ep: u32) -> Result<Self, Error> {
        if tp == 0 || ep == 0 {
            return Err(Error::Layout("--tp-size and --ep-size must be at least 1".into()));
        }
        let Some(ranks) = tp.checked_mul(dp).filter(|&ranks| ranks > 0) else {
            return Err(Error::Layout(format!("--dp-size must be from 1 to {}", u32::MAX / tp)));
        };
        if !ranks.is_multiple_of(ep) {
            return Err(Error::Layout(match dp {
                1 => format!(
                    "--ep-size {ep} must divide --tp-size {tp}, which counts all ranks; \
                     for whole experts on each rank use --tp-size {ep} --ep-size {ep}"
                ),
                _ => format!("--ep-size {ep} must divide the {ranks} ranks of --tp-size {tp} and --dp-size {dp}"),
            }));
        }
        Ok(Self { tp, ep, replicas: dp, ..Self::SINGLE })
    }

    /// SGLang's DP attention: attention, and what hybrids have in its place, is split over `tp / dp` ranks only.
    pub fn with_attention_dp(self, dp: u32) -> Result<Self, Error> {
        match dp > 0 && self.tp.is_multiple_of(dp) {
            true => Ok(Self { attention_dp: dp, ..self }),
            false => Err(Error::Layout(format!("an attention DP size of {dp} must divide --tp-size {}", self.tp))),
        }
    }

    /// SGLang's `--moe-dp-size`: `dp` groups of ranks each hold all the experts.
    pub fn with_moe_dp(self, dp: u32) -> Result<Self, Error> {
        let Self { tp, ep, .. } = self;
        if dp == 0 || !tp.is_multiple_of(dp) {
            return Err(Error::Layout(format!("--moe-dp-size {dp} must divide --tp-size {tp}")));
        }
        if dp > 1 && ep > 1 && ep != tp / dp {
            return Err(Error::Layout(format!("--ep-size {ep} times --moe-dp-size {dp} must equal --tp-size {tp}")));
        }
        Ok(Self { expert_dp: dp, ..self })
    }

    /// SGLang's `--moe-dense-tp-size`, which is 1 or `tp`: the ranks that the dense MLPs of a model with experts are
    /// split over.
    pub fn with_dense_tp(self, ranks: u32) -> Result<Self, Error> {
        match ranks == 1 || ranks == self.tp {
            true => Ok(Self { has_whole_mlp: ranks == 1, ..self }),
            false => Err(Error::Layout(format!("--moe-dense-tp-size must be 1 or the --tp-size, {}", self.tp))),
        }
    }

    /// The number of ranks in a replica.
    pub fn tp(self) -> u32 {
        self.tp
    }

    /// The number of groups that the experts are dealt out to.
    pub fn ep(self) -> u32 {
        self.ep
    }

    /// The ranks of all replicas.
    pub(crate) fn ranks(self) -> u32 {
        self.tp * self.replicas
    }

    /// The ranks that one expert is split over.
    pub(crate) fn expert_shards(self) -> u32 {
        (self.ranks() / self.ep / self.expert_dp).max(1)
    }

    /// The ranks that attention is split over, as a layout of their own.
    pub(crate) fn attention(self) -> Self {
        Self { tp: self.tp / self.attention_dp, ..Self::SINGLE }
    }

    pub(crate) fn has_whole_mlp(self) -> bool {
        self.has_whole_mlp
    }

    /// Whether vLLM splits the tokens of an expert layer, and not its shared expert, over a replica's ranks.
    pub(crate) fn is_sequence_parallel(self) -> bool {
        self.tp > 1 && self.replicas > 1 && self.ep > 1
    }

    /// One rank's part of `total` things that are split over a replica's ranks.
    pub(crate) fn share(self, total: u64, things: &str) -> Result<u64, Error> {
        divide(total, things, self.tp, "--tp-size")
    }
}

impl Default for Parallel {
    fn default() -> Self {
        Self::SINGLE
    }
}

pub(crate) fn divide(total: u64, things: &str, parts: u32, flag: &str) -> Result<u64, Error> {
    if !total.is_multiple_of(parts.into()) {
        return Err(Error::Layout(format!("{total} {things} do not divide by {parts}; choose another {flag}")));
    }
    Ok(total / u64::from(parts))
}

/// Whose habits to follow where engines lay out a model differently.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Conventions {
    /// vLLM's: shared experts stay apart, the first ranks take the experts left over under EP, and a scale block that
    /// TP cuts becomes a smaller square. They suit any consumer that has no habits of its own.
    Vllm,
    /// SGLang's: some models' shared expert joins the routed ones, the experts must divide evenly under EP, and a scale
    /// block that TP cuts shrinks only along the cut.
    Sglang,
}
