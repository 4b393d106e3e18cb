//! The server with what won, beside the untouched one.

use std::fs;

use tiletune_engines::Release;
use tiletune_family::Families;
use tiletune_job::{Error, Event, Job};
use tiletune_planner::Planner;
use tiletune_prove::{Halt, Proof, ProveOptions, Trial};

use super::advice::applicable;
use super::record::{self, Record};
use super::server_plan::ServerPlan;
use super::{choices, natives};

pub fn prove(
    families: Families,
    job: &Job,
    options: &ProveOptions,
    events: &(dyn Fn(Event) + Sync),
) -> Result<Proof, Error> {
    let server = &job.server()?.command;
    let planner = Planner::new(families, job);
    let server_plan = ServerPlan::new(job, &planner)?;
    let (won, advice) = applicable(&server_plan, &planner)?;
    let title = title(&server_plan, &planner)?;
    // A process that has the GPU's driver loaded may keep a server from taking it.
    drop(planner);

    let (applied, folder) = (won.digest(&job.save_dir, &options.flags), record::folder(&job.save_dir).join("logs"));
    for folder in [&folder, &job.cache_dir] {
        fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
    }
    let id = tiletune_gpu_bench::digest(format!("{:?}{applied}", server_plan.server).as_bytes());
    let record_of_choices = advice.variables.get(natives::VARIABLE).map(|folder| choices::path(folder));
    let trial = Trial {
        server,
        title,
        variables: advice.variables.iter().map(|(&name, folder)| (name.into(), folder.clone())).collect(),
        flags: [advice.words(), options.flags.clone()].concat(),
        files: advice.files.iter().cloned().chain(record_of_choices).collect(),
        logs: ["untouched", "tuned"].map(|side| folder.join(format!("{}-{side}.log", &id[..8]))),
        lock: job.cache_dir.join("prove.lock"),
        options,
        tell: &|step| events(Event::Step(step)),
    };
    let mut proof = trial.run().map_err(|halt| match halt {
        Halt::Usage(message) => Error::usage(message),
        Halt::Stopped => Error::new("the proof was stopped, and its servers have ended"),
        Halt::Io(cause) => Error::new(format!("cannot start the server: {cause}")),
    })?;
    proof.notes.splice(0..0, advice.notes);
    if advice.files.iter().any(|file| !advice.variables.values().any(|folder| file.starts_with(folder))) {
        proof
            .notes
            .push("files that are installed in the engine's package serve both sides wherever both read them".into());
    }
    record::add(&job.save_dir, &server_plan.server, &Record::Proved { applied, proof: Box::new(proof.clone()) })?;
    Ok(proof)
}

/// The server in a few words, with what tells it from another command for the same model.
fn title(server_plan: &ServerPlan, planner: &Planner) -> Result<String, Error> {
    let (server, gpu) = (&server_plan.job.server()?.command, planner.machine.device(false)?);
    let fact = |name| server_plan.server.get(name).unwrap_or_default();
    let release = Release::new(server.engine(), planner.machine.release(server.engine()));
    let batches = server.batches(&release, &gpu.name, gpu.memory_bytes, false)?;
    let words = [server.model(), "on", fact("engine"), fact("release"), fact("settings")];
    let words: Vec<_> = words.into_iter().filter(|word| !word.is_empty()).collect();
    let (decode, prefill) = (batches.decode.last().unwrap_or(&1), batches.largest());
    Ok(format!("{}, {} (steps of up to {decode} tokens in decode, {prefill} in prefill)", words.join(" "), gpu.name))
}
