//! A kernel tuner for LLM inference: a model goes in, and verified config files that the engines load come out.
//!
//! Describe the work as a [`Job`]. [`plan`] lists the files that it calls for, [`tune`] searches and saves them, and
//! [`bench`] times what is saved. The `tiletune` command is a thin shell around these functions.
//!
//! ```
//! use tiletune::{Engine, Family, Job};
//!
//! let mut job = Job::default();
//! job.family = Some(Family::FusedMoe);
//! job.engine = Some(Engine::Vllm);
//! job.model = Some("Mixtral-8x7B".into());
//! job.tp_size = Some(2);
//! job.device_name = Some("NVIDIA H100 80GB HBM3".into());
//!
//! let plan = tiletune::plan(&job)?;
//! assert_eq!(plan.tasks[0].file.to_str(), Some("E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3.json"));
//! # Ok::<(), tiletune::Error>(())
//! ```

mod error;
mod families;
mod family;
mod job;
mod machine;
mod merge;
mod planner;
mod precision;
#[cfg(feature = "ray")]
mod ray;
mod replay;
mod report;
mod run;
mod store;

pub use error::Error;
pub use family::Family;
pub use job::{CpuOptions, Job, LoraOptions, Search, Shard};
pub use merge::{Merged, merge};
pub use planner::{Plan, Skipped, Task, plan};
pub use precision::Precision;
#[cfg(feature = "ray")]
pub use ray::Ray;
pub use replay::replay;
pub use report::{Event, Measurement, Report, TaskReport, Timeline};
pub use run::{bench, compile, tune};
pub use tiletune_cpu_moe::{Path as CpuPath, Quant as CpuQuant};
pub use tiletune_gpu_bench::Worker;
#[cfg(feature = "cuda")]
pub use tiletune_gpu_bench::serve;
pub use tiletune_shapes::Overrides;
pub use tiletune_space::NativePath as GpuPath;
pub use tiletune_tune::{Replay, ReplayChoice};
pub use tiletune_tunecfg::{ConfigFile, Engine, Entry, Section, Table};
