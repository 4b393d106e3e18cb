//! Tuning on a Ray cluster: each shard is a Ray job, reached only through the Jobs REST API.
//!
//! A job's command line is a constant. What it is to do goes up in its working folder, with a copy of the save folder,
//! and each task's file and journal come back in its log as the task ends. So no disk is shared, no argument meets a
//! shell, and a job that dies loses only the task in hand.
//!
//! The crate serves `tiletune`, which pins its version. Only what that re-exports is a stable interface.

#![doc(hidden)]
#![forbid(unsafe_code)]

mod client;
mod node;
mod parcel;
mod watch;

pub use client::Cluster;
pub use node::serve;
pub use watch::tune;
