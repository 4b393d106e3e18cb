//! What a search needs to tune the layer: a space, a way to measure it, and a place for the results.

mod bench;
mod data;
mod host;
mod room;
mod space;
mod task;

pub use bench::Bench;
pub use task::{Rates, Task};
