//! The parts of the CUDA driver that both an engine and the tuner's worker use.
#![allow(unsafe_code, reason = "calls the driver")]

pub mod calls;
pub(crate) mod chain;
mod device;
mod module;
mod tensor_map;

pub use calls::Failure;
pub use cust::sys;
pub use device::{current_device, device, devices, limits};
pub use module::{Function, Geometry, Launcher, Module, Slot};
pub(crate) use tensor_map::fill_slots;
pub use tensor_map::{native_argument, triton_map};
