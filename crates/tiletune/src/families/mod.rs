//! Each family's tasks for a model. This is the only place that knows them all.

mod cpu;
mod dense;
mod lora;
mod moe;

use serde_json::{Map, Value};
use tiletune_gpu_bench::{Dtype, Kernel};
use tiletune_shapes::{Linear, Model, Parallel};
use tiletune_space::{GpuLimits, Rejection};
use tiletune_tunecfg::Layout;

use crate::run::{Backend, Engined};
use crate::{Engine, Error, Family, Job, Precision, precision};

/// The best native tile differs at almost every batch size.
const NATIVE_BUDGET: usize = 128;

/// What a family is told.
pub struct Scope<'a> {
    pub job: &'a Job,
    pub model: Option<&'a Model>,
    pub parallel: Parallel,
    pub engine: Engine,
    /// `None` for the CPU family.
    pub gpu: Option<&'a GpuLimits>,
    pub notes: Vec<String>,
}

/// A task before it has a file.
pub struct Draft {
    pub title: String,
    /// All that tells this task's measurements from those of another with the same file name.
    pub shape: Map<String, Value>,
    pub layers: Vec<String>,
    pub count: Option<u32>,
    /// Empty for the standard ones.
    pub batch_sizes: Vec<u32>,
    pub backend: Backend,
}

impl Scope<'_> {
    fn model(&self, family: Family) -> Result<&Model, Error> {
        self.model.ok_or_else(|| Error::usage(format!("{family} needs --model")))
    }

    fn activations(&self) -> Result<Dtype, Error> {
        precision::activations(self.model, self.job)
    }

    /// A native kernel's back end, unless the GPU cannot run its shape.
    fn native<K: Kernel + Layout + Clone + 'static>(
        &self,
        kernel: Result<K, Rejection>,
        what: &str,
        workload: &str,
    ) -> Result<Backend, Error> {
        let kernel = kernel.map_err(|reason| Error::new(format!("the native kernel cannot run {what}: {reason}")))?;
        let path = self.job.gpu_path.map(|path| format!("the {path} path"));
        let workload = [Some(workload).filter(|text| !text.is_empty()), path.as_deref()]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(", ");
        Ok(Backend::gpu(Engined { workload, ..Engined::new(kernel, NATIVE_BUDGET) }))
    }

    /// The GPU, for a GPU family. One that is unknown by its name is planned for as an H100.
    fn gpu(&self) -> GpuLimits {
        self.gpu.filter(|gpu| gpu.compute_capability != (0, 0)).cloned().unwrap_or_else(GpuLimits::h100)
    }

    fn draft(&self, title: String, shape: Value, backend: Backend) -> Draft {
        let shape = if let Value::Object(shape) = shape { shape } else { Map::new() };
        Draft { title, shape, layers: Vec::new(), count: None, batch_sizes: self.job.batch_sizes.clone(), backend }
    }
}

impl Draft {
    fn of_layer(self, layer: Option<&Linear>) -> Self {
        let layers = layer.iter().map(|layer| layer.kind.to_string()).collect();
        Self { layers, count: layer.and_then(|layer| layer.count), ..self }
    }
}

/// The preset and TP size that stand in for a missing `--model`: those that the family's original script assumes.
pub fn usual_model(job: &Job) -> Option<(&'static str, u32)> {
    let described = !job.overrides.is_empty() || !job.shapes.is_empty() || job.script_shapes;
    match job.family {
        Some(Family::CpuMoe) => Some(("Qwen3-30B-A3B", 1)),
        _ if described => None,
        None => Some(("Qwen3-30B-A3B", 1)),
        Some(Family::Mot) => Some(("BAGEL-7B-MoT", 1)),
        Some(Family::W8a8Block) => Some(("DeepSeek-V3", 8)),
        Some(Family::FusedMoe) => Some(("Mixtral-8x7B", 2)),
        Some(Family::LoraCsgmv) => None,
    }
}

/// Why a job that names no family does not call for this one, if it does not.
pub fn not_called_for(family: Family, job: &Job, model: Option<&Model>) -> Result<Option<&'static str>, Error> {
    let has_shapes = !job.shapes.is_empty() || job.script_shapes;
    let (called_for, otherwise) = match (family, model) {
        (Family::Mot, _) if has_shapes => (job.engine == Some(Engine::VllmOmni), "--shape is taken as W8A8's"),
        (Family::W8a8Block, _) if has_shapes => (true, ""),
        (Family::LoraCsgmv, _) => (job.lora.rank.is_some(), "no LoRA --rank was given"),
        (_, None) => (false, "no --model was given"),
        (Family::Mot, Some(model)) => (model.is_mot(), "the model is not a Mixture-of-Transformers"),
        (Family::W8a8Block, Some(model)) => {
            (model.quantization()?.as_ref().and_then(dense::fp8_block).is_some(), "the model has no block-FP8 layers")
        }
        (Family::FusedMoe | Family::CpuMoe, Some(model)) => (model.is_moe()?, "the model has no experts"),
    };
    Ok((!called_for).then_some(otherwise))
}

/// Why an engine cannot run the job's dtype on any GPU, if it cannot.
pub fn refusal(family: Family, job: &Job) -> Option<Error> {
    (family == Family::Mot && job.dtype == Precision::Int8W8a16 && job.engine != Some(Engine::Native))
        .then(dense::mot_int8_refusal)
}

/// A family's units: tasks that run in order on one device.
pub fn drafts(family: Family, scope: &mut Scope) -> Result<Vec<Vec<Draft>>, Error> {
    let alone = |drafts: Vec<Draft>| drafts.into_iter().map(|draft| vec![draft]).collect();
    match family {
        Family::Mot => dense::mot(scope).map(alone),
        Family::LoraCsgmv => lora::drafts(scope).map(alone),
        Family::W8a8Block => dense::w8a8(scope).map(alone),
        Family::FusedMoe => moe::units(scope),
        Family::CpuMoe => cpu::drafts(scope).map(alone),
    }
}
