//! Finds the fastest config of a kernel in few trials.
//!
//! [`search()`] takes a [`Space`](tiletune_space::Space) of configs and an [`Evaluator`] that measures them. It knows no
//! kernel, device or file format of an engine. A [`Journal`] makes it resumable, and a [`Landscape`] records a whole
//! space so that the search can be judged with no device.
//!
//! ```
//! use tiletune_space::Space;
//! use tiletune_tune::{Outcome, Problem, Settings, from_fn, search};
//!
//! #[derive(Clone, Debug, PartialEq)]
//! struct Config {
//!     block: u32,
//!     unroll: u32,
//! }
//!
//! let default = Config { block: 16, unroll: 1 };
//! let space = Space::new(default.clone())
//!     .axis("block", [16, 32, 64, 128], |c| &mut c.block)
//!     .axis("unroll", [1, 2, 4], |c| &mut c.unroll);
//! // A real closure runs the kernel, checks its output and reads a clock.
//! let mut kernel = from_fn(&space, |c, batch_size| {
//!     Outcome::timed(f64::from(10 + c.block.abs_diff(batch_size) + c.unroll.abs_diff(2)))
//! });
//! let problems = [32, 128].map(|batch_size| Problem::new(batch_size, space.point(&default)));
//!
//! let summary = search(&space, &problems, &Settings::default(), &mut kernel, &mut |_| ())?;
//! assert_eq!(space.config(&summary.choices[0].point), Config { block: 32, unroll: 2 });
//! assert_eq!(space.config(&summary.choices[1].point), Config { block: 128, unroll: 2 });
//! # Ok::<(), tiletune_tune::Error>(())
//! ```

mod error;
mod evaluator;
mod job;
mod journal;
mod landscape;
mod outcome;
mod search;
mod summary;

pub use error::Error;
pub use evaluator::{BuildFacts, Effort, Evaluator, Request, from_fn};
pub use job::{Problem, Settings};
pub use journal::{Fingerprint, Journal, Trial};
pub use landscape::{Landscape, Replay, ReplayChoice};
pub use outcome::{Outcome, OutcomeKind, Timing};
pub use search::search;
pub use summary::{Choice, Phase, Progress, Summary, Tally};
