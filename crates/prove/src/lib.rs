//! Measures an inference server beside the untouched one.
//!
//! Both are started on loopback and sent the same loads over their OpenAI interface. `tiletune` re-exports the options
//! and the result; the rest serves it alone.

#![forbid(unsafe_code)]

#[cfg(feature = "trial")]
mod answers;
#[cfg(feature = "trial")]
mod client;
#[cfg(feature = "trial")]
mod loads;
mod options;
#[cfg(feature = "trial")]
mod process;
#[cfg(feature = "trial")]
mod profile;
mod proof;
#[cfg(feature = "trial")]
mod trial;
#[cfg(feature = "trial")]
mod turns;
#[cfg(feature = "trial")]
mod verdict;

pub use options::ProveOptions;
pub use proof::{Agreement, FileUse, GpuTime, Latency, Load, Proof, Verdict};
#[cfg(feature = "trial")]
#[doc(hidden)]
pub use trial::{Halt, Trial};
