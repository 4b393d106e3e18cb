//! The family as the tuner sees it.

mod tasks;

use tiletune_family::engines::{Server, rival};
use tiletune_family::shapes::Model;
use tiletune_family::{
    ConfigUse, Definition, Draft, Error, Family, Fault, Job, Miss, Precision, Recording, Replay, Scope, TILE_KEYS,
    Task, Units, number, operand_bits, tags, tile_of, typed, unless_model, word,
};
use tiletune_launch::Source;
use tiletune_space::NativeTile;
use tiletune_tunecfg::{Engine, Entry, FileName, Layout, Section};

use crate::{Mot, Native, Weights, launch};

/// The definition of `mot`.
pub struct MotFamily;

impl Definition for MotFamily {
    fn name(&self) -> Family {
        Family::Mot
    }

    fn units(&self, scope: &mut Scope) -> Result<Result<Units, Error>, Error> {
        let is_fp8 = tasks::is_fp8(scope)?;
        Ok(match scope.without_fp8().filter(|_| is_fp8) {
            Some(reason) => Err(Error::new(reason)),
            None => Ok(Draft::apart(tasks::drafts(scope)?)),
        })
    }

    fn not_called_for(&self, job: &Job, model: Option<&Model>) -> Result<Option<&'static str>, Error> {
        match job.has_shapes() {
            true => Ok((job.engine != Some(Engine::VllmOmni)).then_some("--shape is taken as W8A8's")),
            false => unless_model(model, |model| Ok(model.is_mot()), "the model is not a Mixture-of-Transformers"),
        }
    }

    fn usual_model(&self, has_sizes: bool) -> Option<(&'static str, u32)> {
        (!has_sizes).then_some(("BAGEL-7B-MoT", 1))
    }

    fn refusal(&self, job: &Job) -> Option<Error> {
        (job.dtype == Precision::Int8W8a16 && job.engine != Some(Engine::Native)).then(tasks::int8_refusal)
    }

    fn example_file(&self) -> Option<FileName> {
        Some(Mot::new(1, 1).file_name())
    }

    fn native_kernels(&self) -> &'static [&'static str] {
        &["mot"]
    }

    fn judge(&self, file: &ConfigUse, section: Option<&Section>, _: u32, entry: &Entry) -> Result<(), Fault> {
        let &FileName::Mot { dtype } = file.name else { return typed::<NativeTile>(entry).map(drop) };
        file.forwards_keys(entry, &TILE_KEYS, &[])?;
        let k = section.map_or(1, |section| section.k);
        tile_of(entry)?.map_or(Ok(()), |tile| file.fits(&tile, k, operand_bits(dtype)))
    }

    fn sources(&self, _: &ConfigUse) -> Vec<Source> {
        vec![launch::SOURCE]
    }

    fn owns_miss(&self, miss: &Miss) -> bool {
        matches!(miss, Miss::Mot(_))
    }

    fn missed_units(&self, scope: &mut Scope, misses: &[&Miss]) -> Result<Units, Error> {
        let shapes: Option<Vec<_>> =
            misses.iter().map(|miss| if let Miss::Mot(shape) = miss { *shape } else { None }).collect();
        let job = scope.job.with(|job| job.shapes = shapes.unwrap_or_else(|| job.shapes.clone()));
        if job.shapes.is_empty() && scope.model.is_none() {
            scope.notes.push("the log misses the whole MoT file and names no shape; give --model".into());
        }
        scope.with_job(&job, tasks::drafts).map(Draft::apart)
    }

    fn plugin_layer(&self, task: &Task, _: &Server) -> Option<rival::Layer> {
        let (fp8, fp16) = (word(task, "dtype") == Weights::Fp8.tag().as_str(), word(task, "out_dtype") == "float16");
        Some(rival::Layer::Mot { n: number(task, "N")?, k: number(task, "K")?, fp8, fp16 })
    }

    fn landscape_name(&self, task: &Task) -> String {
        let (name, dtype) = (format!("mot{}", tags(task, &[("K", "K"), ("N", "N")])), word(task, "dtype"));
        if dtype.contains('_') { format!("{name}_{dtype}") } else { name }
    }

    fn landscape_examples(&self) -> &'static [&'static str] {
        &["mot_K3584_N3584"]
    }

    fn replay(&self, recording: &Recording) -> Result<Replay, Error> {
        let mut kernel = Mot::new(recording.size("n")?, recording.size("k")?);
        if recording.is_native() && recording.says("w8a16") {
            kernel.weights = Weights::Int8;
        } else if recording.says("w8a8") {
            kernel.weights = Weights::Fp8;
        }
        match recording.is_native() {
            true => recording.search_native(|gpu| Native::new(kernel, gpu, None)),
            false => recording.search_kernel(&kernel, false),
        }
    }
}
