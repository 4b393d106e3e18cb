//! What this machine can tune, and what it lacks for the rest.

use std::path::PathBuf;
use std::{env, fs};

use serde::Serialize;
use tiletune_family::Families;
use tiletune_gpu_bench::Compiler;
use tiletune_job::{CpuPath, Error, Family, Job, cards};
use tiletune_launch::nvrtc;
use tiletune_runner::Machine;
use tiletune_tunecfg::Engine;

use crate::Planner;

/// The result of [`doctor`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The processor, the driver, the GPUs, NVRTC, Python, Triton and each engine.
    pub parts: Vec<Part>,
    /// Each family on each engine that has it.
    pub families: Vec<Readiness>,
}

/// Something that tuning may need.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Part {
    /// `processor`, `driver`, `gpu`, `nvrtc`, `python`, `triton` or an engine's name.
    pub name: &'static str,
    /// Whether it is there and usable.
    pub found: bool,
    /// Its version and place, or what is wrong.
    pub detail: String,
    /// The command that would mend it, or where there is none, what to do.
    pub remedy: Option<String>,
}

/// Whether one family can be tuned on one engine.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Readiness {
    /// The family.
    pub family: Family,
    /// Whose kernel.
    pub engine: Engine,
    /// What is in the way. Empty if it can be tuned.
    pub lacks: Vec<Part>,
}

impl Part {
    fn new(name: &'static str, found: Result<String, String>, remedy: impl Into<String>) -> Self {
        match found {
            Ok(detail) => Self { name, found: true, detail, remedy: None },
            Err(detail) => Self { name, found: false, detail, remedy: Some(remedy.into()) },
        }
    }
}

pub fn doctor(families: Families, job: &Job) -> Diagnosis {
    let machine = Machine::new(job);
    let (compiler, python) = (machine.compiler(), machine.python());
    let interpreter = job.python.to_string_lossy();
    let pip =
        |package: &str| format!("{} -m pip install {package}", shlex::try_quote(&interpreter).unwrap_or_default());

    let paths: Vec<_> = CpuPath::available().map(|path| path.to_string()).collect();
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let processor = format!("{}, {threads} threads, with {}", tiletune_job::processor_name(), paths.join(", "));
    let mut parts = vec![Part::new("processor", Ok(processor), "")];
    parts.extend(gpu(job, &machine));
    let nvrtc = compiler.nvrtc().map(|(version, file)| format!("{version} at {}", file.display()));
    let nvrtc = nvrtc.map_err(|error| cause(&error.into()).replace("NVRTC was ", ""));
    parts.push(Part::new("nvrtc", nvrtc, pip(nvrtc::package(nvrtc::driver_version()))));
    let version = python.as_ref().map(|python| format!("{} at {interpreter}", python.version()));
    parts.push(Part::new("python", version.map_err(cause), "name the engine's interpreter with --python"));
    let triton = python.as_ref().ok().and_then(|python| python.triton_version());
    parts.push(Part::new("triton", triton.map(str::to_owned).ok_or("not installed".into()), pip("triton")));
    for &engine in Engine::ALL.iter().filter(|engine| engine.package().is_some()) {
        let describe = |folder: PathBuf| {
            let version = machine.release(engine);
            format!("{}at {}", version.map_or(String::new(), |version| format!("{version} ")), folder.display())
        };
        let absent = |error| if job.engine_path.is_some() { cause(&error) } else { "not installed".into() };
        parts.push(Part::new(
            engine.as_str(),
            machine.package(engine).map(describe).map_err(absent),
            pip(engine.as_str()),
        ));
    }

    let readiness = |family: Family, engine: Engine| {
        let needs = match engine {
            _ if families.get(family).on_processor() => vec![],
            Engine::Native => vec!["gpu", "nvrtc"],
            _ => vec!["gpu", "nvrtc", "python", "triton", engine.as_str()],
        };
        let mut lacks: Vec<_> =
            parts.iter().filter(|part| !part.found && needs.contains(&part.name)).cloned().collect();
        if engine != Engine::Native && lacks.iter().all(|part| ["gpu", "nvrtc"].contains(&part.name)) {
            let lifted =
                lift(families, job, family, engine, &compiler).map(|()| String::new()).map_err(|error| cause(&error));
            let kernel = Part::new("kernel", lifted, pip(&format!("--upgrade {engine}")));
            lacks.extend(Some(kernel).filter(|kernel| !kernel.found));
        }
        Readiness { family, engine, lacks }
    };
    let pairs = Family::ALL.iter().flat_map(|&family| family.engines().iter().map(move |&engine| (family, engine)));
    Diagnosis { families: pairs.map(|(family, engine)| readiness(family, engine)).collect(), parts }
}

/// An error without its own advice.
fn cause(error: &Error) -> String {
    error.to_string().split("; ").next().unwrap_or_default().to_owned()
}

/// The driver, and the GPUs as the worker finds them.
fn gpu(job: &Job, machine: &Machine) -> [Part; 2] {
    const INSTALL: &str = "install NVIDIA's driver for CUDA 12 or later, so that `nvidia-smi` lists the GPU";
    const REBUILD: &str = "CUDA_LIBRARY_PATH=/usr cargo install --locked --path crates/cli --features cuda";
    let gpus = machine.gpu_names().map_err(|error| cause(&error));
    let stated = fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
    let is_version = |word: &&str| word.contains('.') && word.chars().all(|c| c == '.' || c.is_ascii_digit());
    // Under WSL and in some containers a driver works without that file.
    let driver = stated.split_whitespace().find(is_version).or(gpus.is_ok().then_some("of unknown version"));
    let (gpus, remedy) = match (gpus, machine.device(true)) {
        (Err(amd), _) if cards::refusal_here().is_some() => (Err(amd), "use an NVIDIA GPU, or tune cpu-moe"),
        (Ok(names), Ok(gpu)) if gpu.compute_capability.0 < 8 => {
            (Err(format!("{names}, and the kernels need SM 8.0")), "use an Ampere GPU or a later one")
        }
        (Err(_), _) if driver.is_none() && !job.worker.is_installed() => (Err("not found".into()), INSTALL),
        (Err(_), _) if !job.worker.is_installed() => (Err("tiletune was built without GPU support".into()), REBUILD),
        (gpus, _) if driver.is_some() && env::var_os("CUDA_VISIBLE_DEVICES").is_some() => {
            (gpus, "unset CUDA_VISIBLE_DEVICES")
        }
        (gpus, _) => (gpus, INSTALL),
    };
    [Part::new("driver", driver.map(str::to_owned).ok_or("not found".into()), INSTALL), Part::new("gpu", gpus, remedy)]
}

/// Finds a family's kernel in the engine's source, as tuning its usual model would.
fn lift(families: Families, job: &Job, family: Family, engine: Engine, compiler: &Compiler) -> Result<(), Error> {
    let gpu = tiletune_space::GpuLimits::h100();
    let mut usual = Job::default();
    (usual.family, usual.engine, usual.device_name) = (Some(family), Some(engine), Some(gpu.name.clone()));
    (usual.python, usual.engine_path, usual.cache_dir) =
        (job.python.clone(), job.engine_path.clone(), job.cache_dir.clone());
    families.get(family).complete_example(&mut usual);
    let planner = Planner::new(families, &usual);
    let package = planner.machine.package(engine)?;
    for source in planner.lay_out(&usual, false)?.1.iter().flatten().filter_map(|each| each.backend.source()) {
        compiler.program(Some(&package), source, &gpu)?;
    }
    Ok(())
}
