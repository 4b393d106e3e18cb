//! All that the rest of tiletune asks of a family.

use std::mem::discriminant;

use tiletune_engines::{Layer, Miss, Server, rival};
use tiletune_job::{Error, Family, Job, Task};
use tiletune_launch::{Source, Target};
use tiletune_shapes::{Model, Parallel};
use tiletune_tune::Replay;
use tiletune_tunecfg::{ConfigFile, Engine, Entry, FileName, Section};

use crate::{ConfigUse, Fault, Recording, Scope, TILE_KEYS, Units, word};

/// A kind of kernel. Its file names, defaults and launches are those of the kernels in its [`units`](Self::units).
///
/// The methods with a body suit a plain GPU product.
pub trait Definition: Sync {
    fn name(&self) -> Family;

    // Planning.

    /// Its tasks for the scope's model. The inner error is a reason to skip the family; the outer one ends the job.
    fn units(&self, scope: &mut Scope) -> Result<Result<Units, Error>, Error>;

    /// Why a job that names no family does not call for this one, if it does not.
    fn not_called_for(&self, job: &Job, model: Option<&Model>) -> Result<Option<&'static str>, Error>;

    /// The preset and TP size that stand in for a missing `--model`, in a job that `has_sizes` of its own or not.
    fn usual_model(&self, has_sizes: bool) -> Option<(&'static str, u32)>;

    /// Whether it runs on the processor, and so needs neither a GPU nor an engine.
    fn on_processor(&self) -> bool {
        false
    }

    /// Whether its layers are a model's routed experts.
    fn has_experts(&self) -> bool {
        false
    }

    /// Whether it makes its layers from sizes that are too few to describe a model.
    fn needs_no_model(&self) -> bool {
        false
    }

    /// Why the job's engine cannot run its dtype on any GPU, if it cannot.
    fn refusal(&self, _job: &Job) -> Option<Error> {
        None
    }

    /// The keys of a shape that make its tasks alternatives, and not parts of one model, if they differ in them.
    fn alternatives(&self, _job: &Job) -> &'static [&'static str] {
        &[]
    }

    /// Adds what a job that only names the family lacks to have tasks.
    fn complete_example(&self, _job: &mut Job) {}

    // Its files.

    /// Any name of the kind that engines give its files.
    fn example_file(&self) -> Option<FileName>;

    /// Its own kernels, as the names of their files have them.
    fn native_kernels(&self) -> &'static [&'static str];

    fn owns(&self, name: &FileName) -> bool {
        match name {
            FileName::Native { family, .. } => self.native_kernels().contains(&family.as_str()),
            _ => self.example_file().is_some_and(|own| discriminant(&own) == discriminant(name)),
        }
    }

    /// Whether a file's name starts as its own do, and is another kernel's.
    fn is_lookalike(&self, _file_name: &str) -> bool {
        false
    }

    /// Whether its loader reads the name of a Triton version's folder as numbers.
    fn parses_triton_folders(&self) -> bool {
        false
    }

    /// The first thing that is wrong with the entry at key `size` of one of its files.
    fn judge(&self, file: &ConfigUse, section: Option<&Section>, size: u32, entry: &Entry) -> Result<(), Fault>;

    /// What is wrong with one of its files as a whole. `beside` reads another for the same GPU from its folder.
    fn judge_file(
        &self,
        _name: &FileName,
        _contents: &ConfigFile,
        _beside: &dyn Fn(&FileName) -> Option<ConfigFile>,
    ) -> Result<(), Fault> {
        Ok(())
    }

    /// The kernels that are handed a file's entries whole, and whose source thus says which keys they take.
    fn sources(&self, _file: &ConfigUse) -> Vec<Source> {
        Vec::new()
    }

    /// Whether the release of one of those kernels takes a key, if its source tells.
    fn takes_key(&self, file: &ConfigUse, target: &Target, key: &str) -> Option<bool> {
        target.takes_key(key, file.name.is_down())
    }

    /// Whether [`judge`](Self::judge) has rules for a key.
    fn knows_key(&self, key: &str) -> bool {
        TILE_KEYS.contains(&key)
    }

    // Servers.

    /// Whether a warning in a server's log is about its files.
    fn owns_miss(&self, miss: &Miss) -> bool {
        matches!(miss, Miss::File(name, _) if self.owns(name))
    }

    /// The tasks for such warnings. Where there are none, the scope's notes say why.
    fn missed_units(&self, _scope: &mut Scope, _misses: &[&Miss]) -> Result<Units, Error> {
        Ok(Units::new())
    }

    /// What decides the engine's default kernel for a file, and for its task if that is known.
    fn engine_layer<'a>(&self, file: &'a FileName, task: Option<&Task>) -> Layer<'a> {
        let fp16 = task.is_some_and(|task| word(task, "out_dtype") == "float16");
        Layer { file, fp16, expert_parallel: false, grouped: false }
    }

    /// A task's layer as the engine builds it, if the engine has a choice of kernels for it.
    fn rival_layer(&self, _task: &Task) -> Option<rival::Layer> {
        None
    }

    /// A task's layer as the plugin meets it in this server, if it has a hook for it. The engine's own task for a layer
    /// gives the same as the native one.
    fn plugin_layer(&self, task: &Task, _server: &Server) -> Option<rival::Layer> {
        self.rival_layer(task)
    }

    /// The same with the kernels around it, if the plugin can fuse those with a native task's.
    fn fused_layer(&self, _task: &Task, _server: &Server) -> Option<rival::Layer> {
        None
    }

    /// Whether its Triton kernel takes every layer that the flag which selects it would act on.
    fn flag_suits(&self, _model: &Model, _parallel: Parallel) -> bool {
        false
    }

    /// What else would change in a server that was pointed at its files, if anything.
    fn side_effect(&self, _server: &Server) -> Result<Option<&'static str>, Error> {
        Ok(None)
    }

    // Landscapes and reports.

    /// The name under which a task's landscape is recorded, which [`replay`](Self::replay) reads back.
    fn landscape_name(&self, task: &Task) -> String;

    /// One such name for each first word that they may have.
    fn landscape_examples(&self) -> &'static [&'static str];

    fn replay(&self, recording: &Recording) -> Result<Replay, Error>;

    /// Whether the keys of an engine's tables are chunk sizes, and not tokens.
    fn counts_chunks(&self, _engine: Engine) -> bool {
        false
    }

    /// Whether a run ends with one table of every layer's gains.
    fn lists_gains_by_layer(&self) -> bool {
        false
    }
}

/// For [`Definition::not_called_for`]: the reason `otherwise`, unless there is a model and it `has` the family's layers.
pub fn unless_model(
    model: Option<&Model>,
    has: impl FnOnce(&Model) -> Result<bool, Error>,
    otherwise: &'static str,
) -> Result<Option<&'static str>, Error> {
    model.map_or(Ok(Some("no --model was given")), |model| Ok((!has(model)?).then_some(otherwise)))
}

/// A definition for each [`Family`], in the order of [`Family::ALL`].
#[derive(Clone, Copy)]
pub struct Families(pub &'static [&'static dyn Definition]);

impl Families {
    pub fn iter(self) -> impl Iterator<Item = &'static dyn Definition> {
        self.0.iter().copied()
    }

    pub fn get(self, family: Family) -> &'static dyn Definition {
        self.0[family as usize]
    }

    /// `None` for the file of a caller's own kernel.
    pub fn owner(self, name: &FileName) -> Option<&'static dyn Definition> {
        self.iter().find(|family| family.owns(name))
    }
}
