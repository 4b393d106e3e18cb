//! From tables to a verdict: checks and installs files, and finds what wins for a server. It names no family.
//!
//! The crate serves `tiletune`, which pins its version. Only what that re-exports is a stable interface.

#![doc(hidden)]
#![forbid(unsafe_code)]

mod check;
mod install;
mod lookup;
mod reader;
mod server;

pub use check::{Checked, Problem, check, check_for};
pub use install::{Action, Change, Confirmed, InstallOptions, Installed, install, uninstall};
pub use lookup::{Lookup, lookups};
#[cfg(feature = "prove")]
pub use server::prove;
pub use server::{Advice, advise, plan, results, tune};
