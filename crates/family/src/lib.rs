//! The one trait that a kernel family implements, [`Definition`], and what families share in doing so.
//!
//! The crate serves `tiletune`, which pins its version. Only what that re-exports is a stable interface.

#![doc(hidden)]
#![forbid(unsafe_code)]

mod definition;
mod entry;
mod logged;
mod recording;
mod scope;

pub use definition::{Definition, Families, unless_model};
pub use entry::{ConfigUse, Fault, Level, TILE_KEYS, operand_bits, scale_fault, size, tile_of, typed};
pub use logged::units_by_name;
pub use recording::{Recording, number, tags, word};
pub use scope::{Draft, NATIVE_BUDGET, Scope, Units, beyond_native};
// So that a family's crate needs only this one.
pub use {
    serde_json::{Value, json},
    tiletune_engines::{self as engines, Miss},
    tiletune_job::{Error, Family, Job, MOST_OUTPUTS, MOST_TOKENS, Precision, Task},
    tiletune_launch::Source,
    tiletune_runner::{Backend, Companion, GpuTask},
    tiletune_shapes as shapes,
    tiletune_tune::Replay,
};
