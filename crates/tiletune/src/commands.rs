//! What the `tiletune` command does, over the list of families.

use std::path::{Path, PathBuf};

use tiletune_runner::Mode;

use crate::families::FAMILIES;
use crate::{
    Advice, Checked, Diagnosis, Engine, Error, Event, InstallOptions, Installed, Job, Lookup, Plan, Precision, Replay,
    Report,
};
#[cfg(feature = "prove")]
use crate::{Proof, ProveOptions};

/// Lists the shapes, batch sizes and files of a job. With a device name and an engine it needs neither.
///
/// With [a server](Job::set_server) and no device name, the installed engine is asked for its default kernels.
///
/// ```
/// use tiletune::{Engine, Family, Job};
///
/// let mut job = Job::default();
/// (job.family, job.engine) = (Some(Family::FusedMoe), Some(Engine::Vllm));
/// (job.model, job.tp_size) = (Some("Mixtral-8x7B".into()), Some(2));
/// job.device_name = Some("NVIDIA H100 80GB HBM3".into());
///
/// let plan = tiletune::plan(&job)?;
/// assert_eq!(plan.tasks[0].file.to_str(), Some("E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3.json"));
/// # Ok::<(), tiletune::Error>(())
/// ```
///
/// With a server:
///
/// ```
/// let mut job = tiletune::Job::default();
/// job.device_name = Some("NVIDIA H100 80GB HBM3".into());
/// job.set_server(&["sglang serve --model-path Qwen3-30B-A3B --tp 2 --port 8000".into()])?;
///
/// let task = &tiletune::plan(&job)?.tasks[0];
/// assert_eq!((task.default_kernel.as_deref(), task.batch_sizes.last()), (Some("triton"), Some(&8192)));
/// # Ok::<(), tiletune::Error>(())
/// ```
pub fn plan(job: &Job) -> Result<Plan, Error> {
    tiletune_deploy::plan(FAMILIES, job)
}

/// Searches each task, verifies the winners, and merges them into the save folder as each task ends.
///
/// An error means that nothing was started. A task that fails later is in [`Report::failures`], and the others go on.
/// The same job resumes from the save folder's journals.
///
/// With [a server](Job::set_server), a file that it would not read is tuned only if it may beat the server's own kernel.
pub fn tune(job: &Job, events: &(dyn Fn(Event) + Sync)) -> Result<Report, Error> {
    tiletune_deploy::tune(FAMILIES, job, events)
}

/// Times each task's tuned entry, or else its default, beside the default. It searches and saves nothing.
pub fn bench(job: &Job, events: &(dyn Fn(Event) + Sync)) -> Result<Report, Error> {
    tiletune_planner::run(FAMILIES, job, Mode::Bench, events)
}

/// Fills the binary cache with each GPU task's most promising configs, for [`Job::cached_triton`] on another machine.
/// With a device name it needs no GPU.
pub fn compile(job: &Job, events: &(dyn Fn(Event) + Sync)) -> Result<Report, Error> {
    tiletune_planner::run(FAMILIES, job, Mode::Compile, events)
}

/// The results that a save folder's files hold now, from however many runs. A table that several models share is listed
/// for each. Entries that were not measured are left out, and the plan's notes name the files that have none.
pub fn results(save_dir: &Path) -> Result<Report, Error> {
    tiletune_deploy::results(save_dir)
}

/// Runs the search that [`tune`] runs, on a recorded space and with no GPU.
///
/// The file's name gives the family and the shape, as in `w8a8-block_N4608_K7168.csv`, so that the cost model applies.
pub fn replay(csv: &Path, seed: u64, budget: usize) -> Result<Replay, Error> {
    tiletune_planner::replay(FAMILIES, csv, seed, budget)
}

/// Looks at the machine as a job would, with its `python`, `engine_path` and `worker`. It compiles and launches nothing.
pub fn doctor(job: &Job) -> Diagnosis {
    tiletune_planner::doctor(FAMILIES, job)
}

/// The files that the job's engine will look for, and which it would take with its variables set to one of `folders`:
/// the first that has the file. Files that the engine ships count if its package is found.
pub fn lookups(job: &Job, folders: &[PathBuf]) -> Result<Vec<Lookup>, Error> {
    tiletune_deploy::lookups(FAMILIES, job, folders)
}

/// Checks these files, and the JSON files in these folders, as `engine` would read them. `dtype` matters only if it is
/// `int8_w8a8`, whose files vLLM names as it does 16-bit ones.
///
/// It passes a key that any release takes. [`check_for`] holds them to the one that is installed.
pub fn check(paths: &[PathBuf], engine: Engine, dtype: Precision) -> Result<Vec<Checked>, Error> {
    tiletune_deploy::check(FAMILIES, paths, engine, dtype)
}

/// As [`check`], for the job's engine and dtype. If the engine's package is found, an entry may hold only the keys that
/// its source takes.
pub fn check_for(job: &Job, paths: &[PathBuf]) -> Result<Vec<Checked>, Error> {
    tiletune_deploy::check_for(FAMILIES, job, paths)
}

/// Puts the save folder's files where their engine reads them, with a backup of whatever they change, and then asks
/// which files the engine would take. Nothing is changed if one of them fails [`check_for`], or if
/// all are for another GPU.
///
/// With [a server](Job::set_server), only the files that won for it are installed.
pub fn install(job: &Job, options: &InstallOptions) -> Result<Installed, Error> {
    tiletune_deploy::install(FAMILIES, job, options)
}

/// Takes back all that [`install`] has done for the engine, from any save folder: in its package, and in the folders
/// that the same options lead to.
pub fn uninstall(job: &Job, options: &InstallOptions) -> Result<Installed, Error> {
    tiletune_deploy::uninstall(FAMILIES, job, options)
}

/// The variables and flags that won for the job's [server](Job::set_server). It changes nothing but the cache.
///
/// What was last proved slower, wrong or failed is left out. So is everything if the advice cannot be worked out, since
/// that is no reason to keep a server from starting; the notes say why.
pub fn advise(job: &Job) -> Result<Advice, Error> {
    tiletune_deploy::advise(FAMILIES, job)
}

/// Starts the job's [server](Job::set_server) on loopback, without and with what [won](advise) for it, and sends
/// both the same loads. The verdict goes into the save folder, where [`advise`] heeds it.
///
/// A server that fails is a verdict. An error means that there is none, as when the proof was stopped.
#[cfg(feature = "prove")]
pub fn prove(job: &Job, options: &ProveOptions, events: &(dyn Fn(Event) + Sync)) -> Result<Proof, Error> {
    tiletune_deploy::prove(FAMILIES, job, options, events)
}
