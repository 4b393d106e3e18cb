//! A server's whole plan, with what is known of its kernels.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::json;
use tiletune_engines::Kernel;
use tiletune_family::Families;
use tiletune_job::{Error, Family, Job, Plan};
use tiletune_planner::Planner;
use tiletune_runner::Planned;
use tiletune_tune::Fingerprint;
use tiletune_tunecfg::Engine;

use super::engine_worker::EngineWorker;
use super::race::RaceRecord;
use super::record::{self, Record};

/// Every table that a server may look for, whichever of them a job is about.
pub struct ServerPlan {
    /// What races and proofs hold for. Flags that leave the kernels alone, such as the port, are no part of it.
    pub server: Fingerprint,
    pub tasks: Vec<Planned>,
    /// The latest first.
    pub records: Vec<Record>,
    /// The job, with the engine's answers as far as they are known.
    pub job: Job,
}

impl ServerPlan {
    /// It takes the engine's earlier answers from the save folder, and does not import it.
    pub fn new(job: &Job, planner: &Planner) -> Result<Self, Error> {
        let command = &job.server()?.command;
        let (tasks, gpu) = (all_tasks(job, planner)?, planner.machine.device(false)?);
        let tables: Vec<_> = tasks
            .iter()
            .map(|each| (&each.task.file, &each.task.shape, each.task.count, &each.task.batch_sizes))
            .collect();
        let model = Path::new(command.model()).canonicalize().unwrap_or(command.model().into());
        let server = Fingerprint::new()
            .with("engine", command.engine())
            .with("release", planner.machine.release(command.engine()).unwrap_or_default())
            .with("device", gpu.name)
            .with("model", model.display())
            .with("settings", [command.kernel_variables(), command.kernel_flags()].concat().join(" "))
            .with("tables", tiletune_gpu_bench::digest(json!(tables).to_string().as_bytes()));
        let records = if job.search.fresh { Vec::new() } else { record::of(&job.save_dir, &server)? };
        let mut server_plan = Self { server, tasks, records, job: job.clone() };
        let asked = server_plan
            .records
            .iter()
            .find_map(|record| if let Record::Asked(asked) = record { Some(asked.clone()) } else { None });
        asked.map_or(Ok(()), |asked| server_plan.learn(asked, planner))?;
        Ok(server_plan)
    }

    fn learn(&mut self, asked: BTreeMap<PathBuf, Kernel>, planner: &Planner) -> Result<(), Error> {
        self.job = self.job.with_server(|server| server.asked = asked);
        self.tasks = all_tasks(&self.job, planner)?;
        Ok(())
    }

    pub fn last_race(&self, family: Family) -> Option<&RaceRecord> {
        self.records.iter().find_map(|record| match record {
            Record::Raced(raced) if raced.race.family == family => Some(raced),
            _ => None,
        })
    }

    /// Asks the engine about the layers that it has not spoken of. Gives what is to be recorded, and why the table
    /// stands in for any answer.
    pub fn ask(
        &mut self,
        rival: &mut EngineWorker,
        planner: &Planner,
    ) -> Result<(Option<Record>, Option<String>), Error> {
        let mut asked = self.job.server()?.asked.clone();
        let (known, mut failure) = (asked.len(), None);
        let spread_out = self.job.server()?.command.experts_span_ranks();
        for Planned { task, .. } in &self.tasks {
            let family = planner.families.get(task.family);
            let is_open = !(asked.contains_key(&task.file) || spread_out && family.has_experts());
            match family.rival_layer(task).filter(|_| is_open).map(|layer| rival.kernel(layer)) {
                Some(Ok(kernel)) => drop(asked.insert(task.file.clone(), kernel)),
                Some(Err(why)) => drop(failure.get_or_insert(why)),
                None => {}
            }
        }
        let note =
            failure.map(|why| format!("the engine could not be asked for its kernels, so a table stands in: {why}"));
        if asked.len() == known {
            return Ok((None, note));
        }
        self.learn(asked.clone(), planner)?;
        Ok((Some(Record::Asked(asked)), note))
    }
}

fn all_tasks(job: &Job, planner: &Planner) -> Result<Vec<Planned>, Error> {
    let whole = job.with(|job| (job.family, job.batch_sizes, job.shard) = (None, Vec::new(), None));
    Ok(planner.lay_out(&whole, false)?.1.into_iter().flatten().collect())
}

/// The job, with its engine's earlier answers if it has a server.
pub fn recalled(job: &Job, planner: &Planner) -> Result<Job, Error> {
    Ok(if job.server.is_some() { ServerPlan::new(job, planner)?.job } else { job.clone() })
}

pub fn plan(families: Families, job: &Job) -> Result<Plan, Error> {
    let planner = &Planner::new(families, job);
    // The job's own faults come first.
    let by_table = planner.lay_out(job, false)?.0;
    if job.server.is_none() || job.engine == Some(Engine::Native) {
        return Ok(by_table);
    }
    let (mut server_plan, mut note) = (ServerPlan::new(job, planner)?, None);
    if job.device_name.is_none() && planner.machine.package(job.server()?.command.engine()).is_ok() {
        note = server_plan.ask(&mut EngineWorker::new(job, &planner.machine, &|_| ()), planner)?.1;
    }
    let mut plan = planner.lay_out(&server_plan.job, false)?.0;
    plan.notes.extend(note);
    Ok(plan)
}
