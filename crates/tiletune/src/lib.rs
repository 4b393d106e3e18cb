//! A kernel tuner for LLM inference, and the library that an inference engine calls.
//!
//! | To | Use | Feature |
//! |---|---|---|
//! | Look a tuned config up | [`Catalog`] and [`Tuned`] | none; `embedded` for this project's own tables |
//! | Launch a native GPU kernel | `native` | `launch`; `cuda` is that and `tuner` |
//! | Run the CPU expert layer | `cpu_moe` | `tuner`, the default |
//! | Tune a kernel of your own | `Custom` | `tuner` |
//! | Do what the `tiletune` command does | `Job`, with `plan`, `tune`, `check`, `install`, `results` and the rest | `tuner` |
//! | Start from a server's command | `Job::set_server`, with `advise` and `prove` | `tuner`; `prove` |
//!
//! # Looking a config up
//!
//! The files are read once. A lookup then neither allocates nor reads anything.
//!
//! ```
//! use tiletune::{Catalog, Engine, Entry, FileName};
//!
//! let name = "N=512,K=256,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json";
//! let catalog = Catalog::new().with_file(name, r#"{"1": {"num_warps": 2}, "64": {"num_warps": 8}}"#)?;
//!
//! // Any serde type will do in place of `Entry`.
//! let any_shape = FileName::W8a8 { n: 1, k: 1, block_shape: [128, 128] };
//! let tuned = catalog.tuned(&any_shape, Engine::Vllm, "NVIDIA H200", Entry::new().with("num_warps", 4))?;
//! assert_eq!(tuned.get([512, 256], 50).get("num_warps").unwrap(), 8);
//! assert_eq!(tuned.get([999, 256], 50).get("num_warps").unwrap(), 4);
//! # Ok::<(), tiletune::FileError>(())
//! ```

#[cfg(feature = "tuner")]
mod commands;
#[cfg(feature = "tuner")]
mod families;
#[cfg(any(feature = "tuner", feature = "launch"))]
pub mod native;
#[cfg(feature = "ray")]
mod ray;

#[cfg(feature = "ray")]
pub use ray::Ray;
#[cfg(feature = "cuda")]
pub use tiletune_gpu_bench::serve;
pub use tiletune_tunecfg::{
    Catalog, ConfigFile, Dtype, Engine, Entry, Error as FileError, FileName, LoraKernel, Section, Table, Tuned,
};
#[cfg(feature = "prove")]
pub use {commands::prove, tiletune_prove::ProveOptions};
#[cfg(feature = "tuner")]
pub use {
    commands::{
        advise, bench, check, check_for, compile, doctor, install, lookups, plan, replay, results, tune, uninstall,
    },
    families::definition,
    tiletune_cpu_moe::{self as cpu_moe, Path as CpuPath, Quant as CpuQuant},
    tiletune_deploy::{Action, Advice, Change, Checked, Confirmed, InstallOptions, Installed, Lookup, Problem},
    tiletune_family::Level,
    tiletune_gpu_bench::Worker,
    tiletune_job::{
        CpuOptions, Error, Event, Family, Job, LoraOptions, Measurement, Plan, Precision, Race, Report, Search, Shard,
        Skipped, Task, TaskReport, Timeline, Total, Totals,
    },
    tiletune_planner::{Diagnosis, Part, Readiness},
    tiletune_prove::{Agreement, FileUse, GpuTime, Latency, Load, Proof, Verdict},
    tiletune_runner::{Custom, Merged, merge, store::passed_over},
    tiletune_shapes::Overrides,
    tiletune_space::{AxisValue, Estimate, NativePath as GpuPath, Rejection, Space},
    tiletune_tune::{Outcome, Replay, ReplayChoice, Timing},
    tiletune_tunecfg::replace_file,
};

/// The tables in the project's `configs/` folder. Add a save folder of your own with [`Catalog::with_folder`].
#[cfg(feature = "embedded")]
pub fn embedded() -> Catalog {
    let files: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/embedded.rs"));
    let add = |catalog: Catalog, &(name, contents): &(&str, &[u8])| catalog.with_file(name, contents);
    files.iter().try_fold(Catalog::new(), add).expect("the project's own files are well formed")
}
