//! Finds the fastest config of a kernel in few trials.

mod error;
mod evaluator;
mod job;
mod outcome;
mod summary;

pub use error::Error;
pub use evaluator::{BuildFacts, Effort, Evaluator, Request, from_fn};
pub use job::{Problem, Settings};
pub use outcome::{Outcome, OutcomeKind, Timing};
pub use summary::{Choice, Phase, Progress, Summary, Tally};
