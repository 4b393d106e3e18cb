//! What to tune, and how hard to try.

use std::time::Duration;

use tiletune_space::Point;

/// One batch size to tune, with the configs that a challenger is compared against.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The batch size.
    pub batch_size: u32,
    /// What the kernel uses when nothing is tuned.
    pub default: Point,
    /// What it would use now. It stays unless a challenger beats it by more than the measured spread, or it fails.
    pub incumbent: Point,
}

impl Problem {
    /// A problem whose incumbent is the default.
    pub fn new(batch_size: u32, default: Point) -> Self {
        Self { batch_size, incumbent: default.clone(), default }
    }

    /// Sets the incumbent, such as a shipped entry or an earlier winner.
    #[must_use]
    pub fn incumbent(self, incumbent: Point) -> Self {
        Self { incumbent, ..self }
    }
}

/// How hard to search. Start from [`Settings::default`] and set fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The search is a function of this seed and of the outcomes.
    pub seed: u64,
    /// The most distinct configs to try. Defaults and incumbents count, and are measured even beyond it. Fewer
    /// are tried if only hopeless ones remain.
    pub budget: usize,
    /// When to stop trying new configs. The comparisons and the final still follow.
    pub time_limit: Option<Duration>,
    /// Tries every admitted config at every batch size, whatever the budget.
    pub exhaustive: bool,
    /// How many configs are proposed and prepared before the first of them is measured. The default of 16 keeps
    /// parallel compilers busy. With nothing to compile, 1 lets each result guide the next proposal.
    pub lookahead: usize,
    /// Configs to try early, such as the winners of similar shapes, the most promising first. They get up to a
    /// third of the budget.
    pub hints: Vec<Point>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { seed: 0, budget: 96, time_limit: None, exhaustive: false, lookahead: 16, hints: Vec::new() }
    }
}
