//! What a caller asks for, a [`Job`], and what comes of it: a [`Plan`] of tasks and a [`Report`].
//!
//! The crate serves `tiletune`, which pins its version. Only what that re-exports is a stable interface.

#![doc(hidden)]
#![forbid(unsafe_code)]

pub mod cards;
mod command;
mod error;
mod family;
mod job;
mod log;
mod plan;
mod precision;
mod report;
mod server;
mod totals;

pub use error::Error;
pub use family::Family;
pub use job::{CpuOptions, Job, LoraOptions, MOST_OUTPUTS, MOST_TOKENS, Search, Shard};
pub use log::Log;
pub use plan::{Plan, Skipped, Task, Whole};
pub use precision::Precision;
pub use report::{Event, Measurement, Race, Report, TaskReport, Timeline, Work, geometric_mean};
pub use server::Server;
pub use tiletune_cpu_moe::{Path as CpuPath, Quant as CpuQuant, processor_name};
pub use totals::{Total, Totals};
