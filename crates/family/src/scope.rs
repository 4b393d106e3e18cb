//! What a family is told of a job, and the tasks that it answers with.

use serde_json::{Map, Value};
use tiletune_engines::Release;
use tiletune_job::{Error, Family, Job, Precision, cards};
use tiletune_launch::{Dtype, Kernel};
use tiletune_runner::{Backend, GpuTask};
use tiletune_shapes::{ActivationDtype, Conventions, Linear, Model, MoeLayer, Parallel};
use tiletune_space::{GpuLimits, Rejection};
use tiletune_tunecfg::{Engine, Layout};

/// The best native tile differs at almost every batch size.
pub const NATIVE_BUDGET: usize = 128;

/// What a family is told.
pub struct Scope<'a> {
    pub job: &'a Job,
    pub model: Option<&'a Model>,
    pub parallel: Parallel,
    pub engine: Engine,
    /// `None` for a family on the processor.
    pub gpu: Option<&'a GpuLimits>,
    pub notes: Vec<String>,
    /// The engine whose layers these are. For native kernels it is the server's, if the job has one.
    pub host: Engine,
    /// The host's, as it is installed.
    pub release: &'a Release,
}

/// Sets of tasks, each of which runs in order on one device.
pub type Units = Vec<Vec<Draft>>;

/// A task before it has a file.
pub struct Draft {
    pub title: String,
    /// All that tells this task's measurements from those of another with the same file name.
    pub shape: Map<String, Value>,
    pub layers: Vec<String>,
    pub count: Option<u32>,
    /// Empty for the standard ones.
    pub batch_sizes: Vec<u32>,
    pub backend: Box<dyn Backend>,
}

impl<'a> Scope<'a> {
    /// A family's drafts for a job that has a log's sizes in place of the user's.
    pub fn with_job(
        &mut self,
        job: &Job,
        drafts: fn(&mut Scope) -> Result<Vec<Draft>, Error>,
    ) -> Result<Vec<Draft>, Error> {
        job.validate()?;
        let mut inner = Scope { job, notes: Vec::new(), ..*self };
        let drafts = drafts(&mut inner)?;
        self.notes.extend(inner.notes);
        Ok(drafts)
    }

    /// Empty where there is no GPU.
    pub fn device_name(&self) -> &'a str {
        self.gpu.map_or("", |gpu| &gpu.name)
    }

    /// Whose layout the layers have.
    pub fn conventions(&self) -> Conventions {
        if self.host == Engine::Sglang { Conventions::Sglang } else { Conventions::Vllm }
    }

    /// Why the engine would read no FP8 file on this GPU, if it would not.
    pub fn without_fp8(&self) -> Option<String> {
        let gpu = self.gpu.filter(|gpu| self.engine != Engine::Native && cards::lacks_fp8(gpu))?;
        Some(format!("the {} has no FP8 cores, so {} runs no Triton kernel in FP8 on it", gpu.name, self.engine))
    }

    pub fn model(&self, family: Family) -> Result<&'a Model, Error> {
        self.model.ok_or_else(|| Error::usage(format!("{family} needs --model")))
    }

    /// The 16-bit type of activations and outputs.
    pub fn activations(&self) -> Result<Dtype, Error> {
        let half = match (self.job.dtype, self.model) {
            (Precision::Fp16, _) => true,
            (Precision::Bf16, _) | (_, None) => false,
            (_, Some(model)) => model.activation_dtype()? == ActivationDtype::Fp16,
        };
        Ok(if half { Dtype::F16 } else { Dtype::Bf16 })
    }

    /// A native kernel's back end, unless the GPU cannot run its shape.
    pub fn native<K: Kernel + Layout + Clone + 'static>(
        &self,
        kernel: Result<K, Rejection>,
        what: &str,
        workload: &str,
    ) -> Result<Box<dyn Backend>, Error> {
        let kernel = kernel.map_err(|reason| Error::new(format!("the native kernel cannot run {what}: {reason}")))?;
        let path = self.job.gpu_path.map(|path| format!("the {path} path"));
        let workload = [Some(workload).filter(|text| !text.is_empty()), path.as_deref()]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(", ");
        Ok(Box::new(GpuTask { workload, ..GpuTask::new(kernel, NATIVE_BUDGET) }))
    }

    /// The GPU, for a GPU family. One that is unknown by its name is planned for as an H100.
    pub fn gpu(&self) -> GpuLimits {
        self.gpu.filter(|gpu| gpu.compute_capability != (0, 0)).cloned().unwrap_or_else(GpuLimits::h100)
    }

    /// The job's `[N, K]` shapes, which are no layer's.
    pub fn given_shapes(&self) -> Vec<([u32; 2], Option<Linear>)> {
        self.job.shapes.iter().map(|&shape| (shape, None)).collect()
    }

    pub fn draft(&self, title: String, shape: Value, backend: Box<dyn Backend>) -> Draft {
        let shape = if let Value::Object(shape) = shape { shape } else { Map::new() };
        Draft { title, shape, layers: Vec::new(), count: None, batch_sizes: self.job.batch_sizes.clone(), backend }
    }
}

impl Draft {
    /// Each task as a unit of its own.
    pub fn apart(drafts: Vec<Self>) -> Units {
        drafts.into_iter().map(|draft| vec![draft]).collect()
    }

    pub fn of_layer(self, layer: Option<&Linear>) -> Self {
        let layers = layer.iter().map(|layer| layer.kind.to_string()).collect();
        Self { layers, count: layer.and_then(|layer| layer.count), ..self }
    }
}

/// What the experts compute that the CPU layer does not.
pub fn beyond_native(moe: &MoeLayer) -> Option<String> {
    let activation = (moe.activation != "silu").then(|| format!("use {}", moe.activation));
    let extras = [(!moe.gated).then(|| "have no gate".into()), activation, moe.bias.then(|| "add a bias".into())];
    let extras: Vec<String> = extras.into_iter().flatten().collect();
    (!extras.is_empty()).then(|| format!("it computes silu(gate) * up, and these experts {}", extras.join(" and ")))
}
