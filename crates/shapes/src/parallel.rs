//! How a model is split across ranks.

use crate::Error;

/// A parallel layout, spelt as in SGLang.
///
/// There are `tp` ranks, and each holds a `tp`th of every dense layer. The experts are dealt out to `ep` groups of
/// ranks, and each expert is split over the `tp / ep` ranks of its group. So `tp = ep` gives every rank whole experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Parallel {
    tp: u32,
    ep: u32,
}

impl Parallel {
    /// One rank that holds the whole model.
    pub const SINGLE: Self = Self { tp: 1, ep: 1 };

    /// The layout for `--tp-size` and `--ep-size`. Both are at least 1, and `ep` divides `tp`.
    pub fn new(tp: u32, ep: u32) -> Result<Self, Error> {
        if tp == 0 || ep == 0 {
            return Err(Error::Layout("--tp-size and --ep-size must be at least 1".into()));
        }
        if !tp.is_multiple_of(ep) {
            return Err(Error::Layout(format!(
                "--ep-size {ep} must divide --tp-size {tp}, which counts all ranks; \
                 for whole experts on each rank use --tp-size {ep} --ep-size {ep}"
            )));
        }
        Ok(Self { tp, ep })
    }

    /// The number of ranks.
    pub fn tp(self) -> u32 {
        self.tp
    }

    /// The number of groups that the experts are dealt out to.
    pub fn ep(self) -> u32 {
        self.ep
    }

    /// One rank's part of `total` things that are split over all ranks.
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

/// Whose habits to follow where engines lay out a model's experts differently.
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
