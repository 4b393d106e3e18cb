//! From tasks to trials to tables: runs each task on one of the machine's devices, and keeps the save folder.
//!
//! The crate serves `tiletune`, which pins its version. Only what that re-exports is a stable interface.

#![doc(hidden)]
#![forbid(unsafe_code)]

mod backend;
mod custom;
pub mod folder;
mod gpu;
mod machine;
mod merge;
mod recorder;
mod results;
mod resume;
mod schedule;
pub mod store;
mod task_file;
mod tuner;

pub use backend::{Backend, DeviceRun, Mode, Planned, Run, Unit};
pub use custom::Custom;
pub use gpu::{Companion, GpuTask};
pub use machine::Machine;
pub use merge::{Merged, merge, merge_file};
pub use recorder::Recorder;
pub use results::results;
pub use resume::Blames;
pub use schedule::perform;
pub use task_file::TaskFile;
pub use tuner::{Baselines, Tuner};
