//! The worker that imports the engine. It is started when it is first needed.

use std::time::Duration;

use tiletune_engines::Kernel;
use tiletune_engines::rival::{Answer, Layer, Request, SCRIPT};
use tiletune_gpu_bench::Script;
use tiletune_job::{Error, Event, Job};
use tiletune_runner::Machine;

/// FlashInfer compiles some kernels on first use, for many minutes.
const LIMIT: Duration = Duration::from_secs(1800);

pub struct EngineWorker<'a> {
    job: &'a Job,
    machine: &'a Machine<'a>,
    events: &'a (dyn Fn(Event) + Sync),
    script: Option<Result<Script, String>>,
}

impl<'a> EngineWorker<'a> {
    pub fn new(job: &'a Job, machine: &'a Machine, events: &'a (dyn Fn(Event) + Sync)) -> Self {
        Self { job, machine, events, script: None }
    }

    fn open(&self) -> Result<Script, Error> {
        let (command, python) = (&self.job.server()?.command, self.machine.python()?);
        let engine = command.engine();
        let installed = engine.package().and_then(|name| python.package(name)?.canonicalize().ok());
        if installed.is_none() || installed != self.machine.package(engine)?.canonicalize().ok() {
            return Err(Error::new(format!("{} does not import that {engine}", python.executable().display())));
        }
        (self.events)(Event::Step(format!("importing {engine}")));
        let mut script = Script::start(python, &self.job.cache_dir, SCRIPT, "rival", command.variables())?;
        let open = Request::Open { engine, model: command.model().into(), flags: command.kernel_flags() };
        match script.ask(&open, LIMIT).map_err(Error::new)? {
            Answer::Failed(why) => Err(Error::new(why)),
            _ => Ok(script),
        }
    }

    /// A worker that fails is not asked again, since a CUDA error may be sticky. The next request starts another.
    pub fn ask(&mut self, request: &Request) -> Result<Answer, String> {
        let mut script = self.script.take().unwrap_or_else(|| self.open().map_err(|cause| cause.to_string()));
        let answer = script.as_mut().map_err(|why| why.clone()).and_then(|script| script.ask(request, LIMIT));
        let is_sound = matches!(
            (request, &answer),
            (Request::Ask { .. }, Ok(_)) | (_, Ok(Answer::Raced(_) | Answer::Tried { .. } | Answer::Refused(_)))
        );
        self.script = Some(script).filter(|script| is_sound || script.is_err());
        answer.and_then(|answer| if let Answer::Failed(why) = answer { Err(why) } else { Ok(answer) })
    }

    pub fn kernel(&mut self, layer: Layer) -> Result<Kernel, String> {
        match self.ask(&Request::Ask { layer })? {
            Answer::Kernel(kernel) => Ok(kernel),
            other => Err(format!("it answered {other:?}")),
        }
    }
}
