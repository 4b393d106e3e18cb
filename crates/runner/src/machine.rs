//! What this machine has: a Python, engines and GPUs. Each is looked for only when it is needed, and once.

use std::fs;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};

use tiletune_gpu_bench::{Compiler, Gpu, Python};
use tiletune_job::cards::nominal;
use tiletune_job::{Error, Family, Job};
use tiletune_space::GpuLimits;
use tiletune_tunecfg::Engine;

pub struct Machine<'a> {
    job: &'a Job,
    python: OnceLock<Result<Python, String>>,
    gpus: OnceLock<Result<Gpus, String>>,
}

/// The visible GPUs of the first one's kind.
struct Gpus {
    limits: GpuLimits,
    unused: Mutex<Vec<Gpu>>,
    others: Vec<String>,
}

impl<'a> Machine<'a> {
    pub fn new(job: &'a Job) -> Self {
        Self { job, python: OnceLock::new(), gpus: OnceLock::new() }
    }

    pub fn python(&self) -> Result<&Python, Error> {
        let probe = || Python::probe(&self.job.python, &self.job.cache_dir).map_err(|error| error.to_string());
        self.python.get_or_init(probe).as_ref().map_err(Error::new)
    }

    pub fn compiler(&self) -> Compiler {
        let (python, job) = (self.python().cloned().map_err(|error| error.to_string()), self.job);
        Compiler::new(python, &job.cache_dir, job.compile_jobs, job.cached_triton.clone())
    }

    /// The version for SGLang's folders, if the job or the machine has one.
    pub fn triton_version(&self) -> Option<String> {
        let stated = self.job.triton_version.clone().or_else(|| self.job.cached_triton.clone());
        stated.or_else(|| self.python().ok()?.triton_version().map(str::to_owned))
    }

    /// The folder of an engine's package.
    pub fn package(&self, engine: Engine) -> Result<PathBuf, Error> {
        let name = engine.package().ok_or_else(|| Error::new(format!("{engine} has no Python package")))?;
        let Some(path) = &self.job.engine_path else {
            return self.python()?.package(name).map(PathBuf::from).ok_or_else(|| {
                let python = self.job.python.display();
                Error::new(format!(
                    "{python} has no {engine}; name its Python with --python, or its source with --engine-path"
                ))
            });
        };
        let unreadable = |cause| Error::new(format!("cannot read --engine-path {}: {cause}", path.display()));
        let path = path.canonicalize().and_then(|path| path.read_dir().map(|_| path)).map_err(unreadable)?;
        let nested = [path.join(name), path.join("python").join(name)].into_iter().find(|folder| folder.is_dir());
        // An engine that was asked for by name may be a bare folder of its source files.
        let bare = || (path.ends_with(name) || self.job.engine == Some(engine)).then(|| path.clone());
        nested.or_else(bare).ok_or_else(|| Error::new(format!("{} holds no {engine}", path.display())))
    }

    /// The version of an engine, if pip has left one beside its package or its build has left one inside.
    pub fn release(&self, engine: Engine) -> Option<String> {
        let (prefix, package) = (format!("{}-", engine.package()?), self.package(engine).ok()?);
        let built = fs::read_to_string(package.join("_version.py")).unwrap_or_default();
        let built = built.lines().find_map(|line| line.strip_prefix("__version__ = ")?.split(['\'', '"']).nth(1));
        let beside = package.parent()?.read_dir().ok()?.flatten().find_map(|entry| {
            Some(entry.file_name().to_str()?.strip_prefix(&prefix)?.strip_suffix(".dist-info")?.to_owned())
        });
        beside.or(built.map(str::to_owned))
    }

    /// The engine to tune a GPU family on, for a job that has `named` one or not. The inner error is why there is none.
    pub fn engine(&self, named: Option<Engine>, family: Family) -> Result<Result<Engine, Error>, Error> {
        let choices = family.engines().iter().map(|engine| engine.as_str()).collect::<Vec<_>>().join(" or ");
        let installed = || family.engines().iter().copied().filter(|&engine| self.package(engine).is_ok());
        Ok(match named {
            Some(engine) if family.engines().contains(&engine) => Ok(engine),
            Some(engine) => Err(Error::usage(format!("{engine} has no {family} kernel; use --engine {choices}"))),
            None => match installed().collect::<Vec<_>>()[..] {
                [engine] => Ok(engine),
                // A Python that was named but does not run may well have the engine.
                [] if self.job.python != Job::default().python && self.python().is_err() => {
                    Err(self.python().unwrap_err())
                }
                [] => Ok(Engine::Native),
                _ => {
                    return Err(Error::usage(format!("several engines have {family}; choose with --engine {choices}")));
                }
            },
        })
    }

    fn gpus(&self) -> Result<&Gpus, Error> {
        let find = || {
            let job = self.job;
            let all = Gpu::all(&job.worker, job.seed, job.search.trial_timeout);
            let all = all.map_err(|error| tiletune_job::cards::refusal_here().unwrap_or(error.to_string()))?;
            let limits = all[0].limits().clone();
            let (alike, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|gpu| gpu.limits().name == limits.name);
            let others = others.iter().map(|gpu| format!("GPU {} ({})", gpu.ordinal(), gpu.limits().name)).collect();
            Ok(Gpus { limits, unused: Mutex::new(alike), others })
        };
        self.gpus.get_or_init(find).as_ref().map_err(Error::new)
    }

    /// Every visible GPU, in words.
    pub fn gpu_names(&self) -> Result<String, Error> {
        let Gpus { limits, unused, others } = self.gpus()?;
        let (count, (major, minor)) =
            (unused.lock().unwrap_or_else(PoisonError::into_inner).len(), limits.compute_capability);
        let alike = format!("{count} x {}, SM {major}.{minor}, {} GiB", limits.name, limits.memory_bytes >> 30);
        Ok([&[alike], &others[..]].concat().join("; "))
    }

    /// The GPUs to work on, and the names of those that are of another kind.
    pub fn take_gpus(&self) -> Result<(Vec<Gpu>, &[String]), Error> {
        let gpus = self.gpus()?;
        Ok((std::mem::take(&mut gpus.unused.lock().unwrap_or_else(PoisonError::into_inner)), &gpus.others))
    }

    /// The GPU that files are named for. Unless something will be `measured`, its name is enough.
    pub fn device(&self, measured: bool) -> Result<GpuLimits, Error> {
        let logged = self.job.logged.as_ref().and_then(|log| log.missed.device.as_ref());
        let mut limits = match self.job.device_name.as_ref().or(logged) {
            Some(name) if !measured => nominal(name),
            _ => self.gpus()?.limits.clone(),
        };
        limits.name = self.job.device_name.clone().unwrap_or(limits.name);
        Ok(limits)
    }
}
