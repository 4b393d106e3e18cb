//! The `tiletune` executable, driven as a user drives it.
//!
//! GPU families run on [`mock`]s of the worker and of Python, so only the ignored tests need more than Rust.
#![cfg(target_os = "linux")]

mod bad_input;
mod check;
mod commands;
mod deployments;
mod doctor;
mod engines;
mod faults;
mod files;
mod folders;
mod install;
mod kills;
mod layouts;
mod mock;
mod models;
mod plugin;
mod prove;
mod ray;
mod releases;
mod report;
mod rig;
mod script_flags;
mod serving;
mod shards;
mod terminal;
mod typed;
mod writers;
