//! A fast quantised Mixture-of-Experts layer for CPUs, and its tuner.
//!
//! For each token, a [`Layer`] computes `Σ weight * down(silu(gate · x) * (up · x))` over the experts that the token is
//! routed to, on int8 or int4 weights, or another [`Activation`] in SiLU's place.
//! It picks its instructions ([`Path`]) when it runs, and its tiling ([`Config`])
//! from a tuned table if it has one. Neither changes a bit of the result.
//!
//! ```
//! use tiletune_cpu_moe::{Batch, Expert, Layer, Options, Pool, Quant, Shape, bf16};
//!
//! let (experts, hidden, intermediate, top_k) = (4, 64, 32, 2);
//! let pool = Pool::new(Pool::available_threads())?;
//! let shape = Shape::new(experts, hidden, intermediate, top_k)?;
//! let mut layer = Layer::new(shape, Quant::Int8, &pool, &Options::default())?;
//!
//! let matrix = vec![bf16::from_f32(0.125); hidden * intermediate];
//! for expert in 0..experts {
//!     layer.load_expert(expert, &Expert::new(&matrix, &matrix, &matrix))?;
//! }
//!
//! let (input, mut output) = (vec![bf16::ONE; hidden], vec![bf16::ZERO; hidden]);
//! layer.forward(&Batch::new(&input, &[3, 0], &[0.75, 0.25]), &mut output)?;
//! assert!((output[0].to_f32() - 256.0).abs() <= 1.0);
//! # Ok::<_, tiletune_cpu_moe::Error>(())
//! ```
//!
//! With the `checkpoint` feature, a `Checkpoint` loads layers from GGUF and safetensors files. [`Layer::save`] and
//! [`Layer::open`] spare a second start the quantising.
//!
//! With the `tune` feature, which is on by default, a `Task` gives a search everything it needs to fill that table.

mod activation;
mod batch;
#[cfg(feature = "checkpoint")]
mod checkpoint;
mod config;
mod crew;
mod element;
mod error;
mod expert;
mod file;
mod finish;
mod fold;
mod forward;
mod kernel;
mod layer;
mod math;
mod memory;
mod multiply;
mod nodes;
mod pack;
mod path;
mod pool;
mod quantise;
mod rotate;
mod route;
mod saved;
mod scratch;
mod shape;
#[cfg(feature = "tune")]
mod tuning;
#[cfg(test)]
mod twin;
mod weights;

pub use activation::Activation;
pub use batch::Batch;
#[cfg(feature = "checkpoint")]
pub use checkpoint::Checkpoint;
pub use config::{Config, Prefetch};
pub use element::{Element, Id};
pub use error::Error;
pub use expert::Expert;
pub use file::{FAMILY, processor_name};
pub use half::{bf16, f16};
pub use layer::{Layer, Options};
pub use path::Path;
pub use pool::Pool;
pub use shape::{Group, Quant, Shape};
#[cfg(feature = "tune")]
pub use tuning::{Bench, Rates, Task};
