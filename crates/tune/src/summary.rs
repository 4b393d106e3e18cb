//! What a search reports, while it runs and at its end.

use std::fmt;

use serde::{Deserialize, Serialize};
use tiletune_space::Point;

use crate::{OutcomeKind, Timing};

/// The config to use at one batch size. All three timings come from one interleaved final.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Choice {
    /// The batch size.
    pub batch_size: u32,
    /// The winner, which may be the incumbent.
    pub point: Point,
    /// The winner's time.
    pub timing: Timing,
    /// The default's time, if it ran.
    pub default: Option<Timing>,
    /// The incumbent's time, if it ran.
    pub incumbent: Option<Timing>,
}

/// How many trials ended one way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tally {
    /// How they ended.
    pub kind: OutcomeKind,
    /// The reason that they gave; empty for timed trials.
    pub reason: String,
    /// The number of trials, each of one config at one batch size.
    pub count: usize,
}

/// The result of a search.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// One choice for each batch size at which anything ran, in the order of the problems.
    pub choices: Vec<Choice>,
    /// The other batch sizes, each with the reason.
    pub failed: Vec<(u32, String)>,
    /// The number of distinct configs tried.
    pub evaluated: usize,
    /// The trials by kind and reason, in that order.
    pub outcomes: Vec<Tally>,
}

impl Summary {
    /// The number of trials of one kind, whatever their reason.
    pub fn count(&self, kind: OutcomeKind) -> usize {
        self.outcomes.iter().filter(|tally| tally.kind == kind).map(|tally| tally.count).sum()
    }
}

/// The part of a search that is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// Trying new configs; a step is one config.
    Screen,
    /// Re-measuring contenders; a step is one batch size.
    Compare,
    /// Measuring finalists; a step is one batch size.
    Final,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Screen => "screening",
            Self::Compare => "comparing",
            Self::Final => "final",
        })
    }
}

/// How far a search has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// What the search is doing.
    pub phase: Phase,
    /// Steps finished, over all phases. It never falls, and the last report has it equal to `total`.
    pub done: usize,
    /// Steps in the whole search. It changes if the space or the time runs out before the budget does.
    pub total: usize,
}
