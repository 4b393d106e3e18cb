//! From a deployment to its tasks. It reaches families through their trait, and names none.
//!
//! The crate serves `tiletune`, which pins its version. Only what that re-exports is a stable interface.

#![doc(hidden)]
#![forbid(unsafe_code)]

mod defaults;
mod deployment;
mod doctor;
mod logged;
mod planner;
mod replay;
mod requantise;

pub use defaults::Defaults;
pub use deployment::Deployment;
pub use doctor::{Diagnosis, Part, Readiness, doctor};
pub use planner::{Planner, run};
pub use replay::replay;
