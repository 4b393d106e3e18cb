//! The model that a job names, and how it is laid out over the ranks.

use std::sync::Arc;

use tiletune_family::{Definition, Families};
use tiletune_job::{Error, Job, Log, cards};
use tiletune_shapes::{Model, Parallel};
use tiletune_tunecfg::Engine;

use crate::requantise::requantise;

/// The preset and TP size of a job that names neither a family nor a model.
const USUAL_MODEL: (&str, u32) = ("Qwen3-30B-A3B", 1);

pub struct Deployment {
    pub model: Option<Model>,
    /// The layout on the engine that the job names. With none named, an engine may [differ](Self::layout).
    pub parallel: Parallel,
    /// The files that a server has missed, if those are all that is to be tuned.
    pub log: Option<Arc<Log>>,
    /// See `Task::model`.
    pub label: Option<String>,
    /// What was assumed.
    pub notes: Vec<String>,
    tp_size: Option<u32>,
}

impl Deployment {
    pub fn new(families: Families, job: &Job) -> Result<Self, Error> {
        let (log, family) = (job.parsed_log()?, job.family.map(|name| families.get(name)));
        let device = job.device_name.as_deref().or(log.as_ref().and_then(|log| log.missed.device.as_deref()));
        if let Some(refusal) = device.and_then(cards::refusal).filter(|_| !family.is_some_and(Definition::on_processor))
        {
            return Err(refusal);
        }
        let (mut overrides, mut notes) = (job.overrides.clone(), Vec::new());
        if family.is_some_and(Definition::has_experts) && overrides.moe_intermediate_size.is_none() {
            overrides.moe_intermediate_size = overrides.intermediate_size;
        }
        let is_described = !overrides.is_empty();
        if !job.shared_experts_fusion {
            overrides.set("fuse_shared_experts=false")?;
        }
        let (mut tp_size, has_sizes) = (job.tp_size, !job.overrides.is_empty() || job.has_shapes());
        let usual = family.map_or((!has_sizes).then_some(USUAL_MODEL), |family| family.usual_model(has_sizes));
        let model = match (&job.model, usual) {
            (Some(name), _) => Some(Model::load(name, &overrides)?),
            (None, _) if log.is_some() => None,
            (None, Some((name, usual_tp))) => {
                let tp_size = *tp_size.get_or_insert(usual_tp.max(job.ep_size));
                let sizes = if is_described { ", except for the sizes given" } else { "" };
                notes.push(format!("no --model was given, so the shapes are those of {name} at TP {tp_size}{sizes}"));
                Some(Model::load(name, &overrides)?)
            }
            (None, None) if !is_described || family.is_some_and(Definition::needs_no_model) => None,
            (None, None) => Some(Model::from_overrides(&overrides)?),
        };
        let model = model.map(|model| requantise(model, job)).transpose()?;
        notes.extend(model.iter().flat_map(Model::notes));
        notes.extend(log.iter().flat_map(|log| log.missed.notes.clone()));
        let named = job.device_name.as_deref().filter(|_| job.engine != Some(Engine::VllmOmni));
        notes.extend(named.and_then(cards::doubt));

        let mut deployment = Self { model, parallel: Parallel::SINGLE, log, label: None, notes, tp_size };
        deployment.parallel = deployment.layout(job, job.engine.unwrap_or(Engine::Native))?;
        deployment.label = deployment.model.as_ref().map(|model| label(model, deployment.parallel, job));
        Ok(deployment)
    }

    /// The layout that an engine makes of the job's flags. Native kernels take either engine's.
    pub fn layout(&self, job: &Job, engine: Engine) -> Result<Parallel, Error> {
        let sglang_flags = [
            (job.dp_attention, "DP attention"),
            (job.moe_dp_size != 1, "--moe-dp-size"),
            (job.moe_dense_tp_size.is_some(), "--moe-dense-tp-size"),
        ];
        let sglang_flag = sglang_flags.into_iter().find_map(|(is_given, flag)| is_given.then_some(flag));
        let is_vllm = matches!(engine, Engine::Vllm | Engine::VllmOmni);
        if let Some(flag) = sglang_flag.filter(|_| is_vllm) {
            return Err(Error::usage(format!(
                "{flag} is SGLang's; {engine} has --dp-size and --enable-expert-parallel"
            )));
        }
        let (dp, moe_dp) = (job.dp_size, job.moe_dp_size);
        let layout = if engine == Engine::Sglang || sglang_flag.is_some() {
            // Without DP attention, SGLang's replicas are whole servers.
            let attention_dp = if job.dp_attention { dp } else { 1 };
            let tp = self.tp_size.unwrap_or(job.ep_size.saturating_mul(moe_dp).max(attention_dp));
            let ep = if job.expert_parallel && job.ep_size == 1 { (tp / moe_dp.max(1)).max(1) } else { job.ep_size };
            let layout = Parallel::new(tp, ep).and_then(|all| all.with_attention_dp(attention_dp)?.with_moe_dp(moe_dp));
            layout.and_then(|layout| job.moe_dense_tp_size.map_or(Ok(layout), |ranks| layout.with_dense_tp(ranks)))
        } else {
            let tp = self.tp_size.unwrap_or(job.ep_size.div_ceil(dp.max(1)));
            let ranks = tp.saturating_mul(dp);
            let ep = if job.expert_parallel && job.ep_size == 1 { ranks } else { job.ep_size };
            if is_vllm
                && job.expert_parallel
                && self.model.as_ref().is_some_and(|model| matches!(model.is_moe(), Ok(false)))
            {
                return Err(Error::usage(format!(
                    "{engine} refuses --enable-expert-parallel for a model with no experts"
                )));
            }
            Parallel::replicated(tp, dp, ep)
        };
        layout.map_err(|error| Error::usage(error.to_string()))
    }
}

fn label(model: &Model, parallel: Parallel, job: &Job) -> String {
    let dp = if job.dp_attention { "attention DP" } else { "DP" };
    let sizes = [("EP", parallel.ep()), (dp, job.dp_size), ("MoE DP", job.moe_dp_size)];
    let sizes: String = sizes.iter().filter(|size| size.1 > 1).map(|(name, size)| format!(", {name} {size}")).collect();
    format!("{} at TP {}{sizes}", model.name(), parallel.tp())
}
