//! The CPU expert layer as C functions, for the Python package alone. It needs neither a driver nor torch.
//!
//! A function that can fail returns null or -1, and `tiletune_reply` then gives the reason. Python checks the type,
//! sizes and strides of every tensor, and keeps each handle and tensor alive for as long as it is used here.

#![allow(unsafe_code)]

mod call;
mod load;
mod queue;
mod reply;

use std::sync::{Arc, RwLock};

use reply::{Outcome, attempt, handle, reply};
use tiletune_cpu_moe::Layer;

/// Python's threads may share a layer, and the queue holds on to one that it has yet to run.
type Shared = Arc<RwLock<Layer>>;
