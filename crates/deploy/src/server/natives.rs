//! The native kernels for a server: which of its layers have one, and their race against the engine's own.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{self, Path};

use tiletune_engines::Release;
use tiletune_engines::rival::{Answer, Layer, Request};
use tiletune_family::Definition;
use tiletune_job::{Error, Family, Job, Task, TaskReport};
use tiletune_planner::Planner;
use tiletune_tunecfg::Engine;

use super::choices::{self, Choice, Setting};
use super::engine_worker::EngineWorker;
use super::race;
use super::server_plan::ServerPlan;

/// The one variable that turns the plugins on.
pub const VARIABLE: &str = "TILETUNE_DIR";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A server that can load the plugin.
pub struct Natives {
    setting: Setting,
    flags: String,
    pub families: Vec<NativeFamily>,
    /// Why other families have no native kernel.
    pub notes: Vec<String>,
}

pub struct NativeFamily {
    /// What tunes it.
    pub job: Job,
    /// Each layer, with its one or two tables.
    pub layers: Vec<(Layer, Vec<Task>)>,
    most_decode: u32,
    /// The server's largest step. A diffusion model's has no bound that the command tells.
    most_tokens: u32,
}

/// Why the server would not load the plugin, if it would not.
pub fn obstacle(job: &Job, planner: &Planner) -> Result<Option<String>, Error> {
    let (command, machine) = (&job.server()?.command, &planner.machine);
    let package = machine.python().ok().and_then(|python| python.package("tiletune"));
    let list = if command.engine() == Engine::Sglang { "SGLANG_PLUGINS" } else { "VLLM_PLUGINS" };
    // SGLang takes an empty list for none given.
    let listed = command.variable(list).filter(|names| !names.is_empty() || command.engine() != Engine::Sglang);
    Ok(if !package.is_some_and(|package| package.join("_native.abi3.so").is_file()) {
        Some("tiletune's wheel is not installed in the server's Python".into())
    } else if listed.is_some_and(|names| names.split(',').all(|name| name.trim() != "tiletune")) {
        Some(format!("{list} does not name tiletune"))
    } else {
        let release = machine.release(command.engine());
        let is_known = Release::new(command.engine(), release.clone()).has_plugin();
        (!is_known).then(|| format!("the plugin does not know {} {}", command.engine(), release.unwrap_or_default()))
    })
}

impl Natives {
    /// The inner error is the [`obstacle`].
    pub fn new(server_plan: &ServerPlan, planner: &Planner) -> Result<Result<Self, String>, Error> {
        let (job, command) = (&server_plan.job, &server_plan.job.server()?.command);
        if let Some(why) = obstacle(job, planner)? {
            return Ok(Err(why));
        }
        let (engine, gpu) = (command.engine(), planner.machine.device(false)?);
        let release = planner.machine.release(engine);
        let (mut families, mut notes) = (Vec::new(), Vec::new());
        let has = |family: Family| server_plan.tasks.iter().any(|each| each.task.family == family);
        // Experts in FP4 have a native kernel and no file of the engine's.
        let is_due =
            |family: &&dyn Definition| has(family.name()) || family.has_experts() && engine != Engine::VllmOmni;
        for family in planner.families.iter().filter(|each| is_due(each) && !each.on_processor()) {
            let mut job = job.with_server(|server| (server.asked, server.only) = (BTreeMap::new(), None));
            (job.family, job.engine) = (Some(family.name()), Some(Engine::Native));
            let units = match planner.lay_out(&job, false) {
                Ok((_, units)) => units,
                Err(_) if !has(family.name()) => continue,
                Err(why) => {
                    notes.push(format!("{} has no native kernel for this server: {why}", family.name()));
                    continue;
                }
            };
            let mut layers = Vec::new();
            for unit in units {
                let tasks: Vec<Task> = unit.into_iter().map(|each| each.task).collect();
                let own = [family.plugin_layer(&tasks[0], command), family.fused_layer(&tasks[0], command)];
                layers.extend(own.into_iter().flatten().map(|layer| (layer, tasks.clone())));
            }
            let known = Release::new(engine, release.clone());
            let batches = command.batches(&known, &gpu.name, gpu.memory_bytes, family.has_experts())?;
            let (most_decode, most_tokens) = match engine {
                Engine::VllmOmni => (0, u32::MAX),
                _ => (batches.decode.last().copied().unwrap_or(0), batches.largest()),
            };
            families.push(NativeFamily { layers, job, most_decode, most_tokens });
        }
        let setting =
            Setting { engine, release: release.unwrap_or_default(), device: gpu.name, tiletune: VERSION.into() };
        let flags = server_plan.server.get("settings").unwrap_or_default().to_owned();
        Ok(Ok(Self { setting, flags, families, notes }))
    }

    /// The races of this server's layers whose tables have not changed since.
    pub fn choices(&self, save_dir: &Path) -> Result<Vec<Choice>, Error> {
        let layers = || self.families.iter().flat_map(|family| &family.layers);
        let mut all = choices::read(save_dir)?;
        all.retain(|choice| choice.setting == self.setting && layers().any(|layer| is_of(choice, layer)));
        all.retain(|choice| choice.is_current(save_dir));
        Ok(all)
    }

    /// Races one layer and records that, unless it has been raced. The inner error is why the plugin cannot take it.
    pub fn race(
        &self,
        rival: &mut EngineWorker,
        family: &NativeFamily,
        own @ (layer, tasks): &(Layer, Vec<Task>),
        reports: &[TaskReport],
    ) -> Result<Result<Choice, String>, Error> {
        let Job { save_dir, cache_dir, search, .. } = &family.job;
        let is_tuned =
            |task: &Task| reports.iter().find(|each| each.task.file == task.file && each.failures.is_empty());
        let Some(tuned) = tasks.iter().map(is_tuned).collect::<Option<Vec<_>>>() else {
            return Ok(Err("its tables were not tuned whole".into()));
        };
        let mut sizes = sizes(&tasks[0].batch_sizes, family.most_tokens);
        let is_earlier = |old: &Choice| old.setting == self.setting && is_of(old, own) && old.flags == self.flags;
        if let Some(earlier) = choices::read(save_dir)?.into_iter().rfind(is_earlier) {
            let raced: BTreeSet<u32> = earlier.heats.iter().map(|heat| heat.batch_size).collect();
            if earlier.is_current(save_dir) && raced.is_superset(&sizes) && !search.fresh {
                return Ok(Ok(earlier));
            }
            // Another server may have the same layer, at sizes of its own.
            sizes.extend(raced);
        }
        let whole = |folder: &Path| path::absolute(folder).unwrap_or(folder.into()).to_string_lossy().into_owned();
        let request = Request::RaceNative {
            layer: layer.clone(),
            batches: sizes.into_iter().map(|size| race::turns(&tuned[0].measurements, size)).collect(),
            tables: whole(save_dir),
            cache_dir: whole(cache_dir),
            release: VERSION,
        };
        let tables =
            tasks.iter().map(|task| (task.file.clone(), choices::table_digest(save_dir, &task.file))).collect();
        let choice = match rival.ask(&request) {
            Ok(Answer::Tried { layer: name, rival, heats }) => Choice {
                setting: self.setting.clone(),
                layer: name,
                rival,
                spans: choices::spans(&heats, layer.is_all_or_none()),
                tables,
                cache_dir: whole(cache_dir),
                family: tasks[0].family,
                built: layer.clone(),
                flags: self.flags.clone(),
                most_decode: family.most_decode,
                heats,
            },
            Ok(Answer::Refused(why)) | Err(why) => return Ok(Err(why)),
            Ok(other) => return Ok(Err(format!("it answered {other:?}"))),
        };
        choices::add(save_dir, &choice)?;
        Ok(Ok(choice))
    }
}

/// Layers of one size may differ in their number types, and then their tables do.
fn is_of(choice: &Choice, (layer, tasks): &(Layer, Vec<Task>)) -> bool {
    choice.built == *layer && tasks.iter().all(|task| choice.tables.contains_key(&task.file))
}

/// Of the tuned sizes, about one for each doubling up to the largest step. Each may cost the engine's kernel a compile.
fn sizes(tuned: &[u32], most_tokens: u32) -> BTreeSet<u32> {
    let last = tuned.iter().copied().find(|&size| size >= most_tokens).or(tuned.last().copied());
    let mut kept = BTreeSet::new();
    for &size in tuned.iter().filter(|&&size| Some(size) < last) {
        if kept.last().is_none_or(|&before| f64::from(size) >= 1.9 * f64::from(before)) {
            kept.insert(size);
        }
    }
    kept.extend(last);
    kept
}

/// Whether the plugin takes the layer of an engine's task at every size, so that its file would never be read.
pub fn is_replaced(task: &Task, choices: &[Choice], job: &Job, planner: &Planner) -> bool {
    let layer = job.server.as_ref().and_then(|own| planner.families.get(task.family).plugin_layer(task, &own.command));
    choices.iter().any(|choice| choice.is_whole() && Some(&choice.built) == layer.as_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_race_has_a_size_for_each_doubling_and_covers_the_largest_step() {
        let tuned = [1, 2, 16, 24, 32, 48, 1024, 1536, 2048, 3072, 30720];
        assert_eq!(Vec::from_iter(sizes(&tuned, 3000)), [1, 2, 16, 32, 1024, 2048, 3072]);
        assert_eq!(sizes(&tuned, u32::MAX).last(), Some(&30720));
    }
}
