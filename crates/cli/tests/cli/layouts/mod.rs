//! The planner against the engines' own model code, which builds each published model under each layout.

use std::collections::BTreeSet;
use std::fs::File;

use serde_json::{Value, json};
use tiletune::{Engine, Family, Job, Precision};

use crate::engines::{SGLANG, VLLM, package};
use crate::mock::H100;
use crate::rig::{Ran, Rig, items, variable, workspace};

/// Enough of a model's layers to meet each kind.
const LAYERS: u32 = 8;

/// TP, DP and whether there is EP. SGLang's DP is that of attention, which divides its ranks.
fn layouts(engine: Engine) -> impl Iterator<Item = (u32, u32, bool)> {
    let sizes = [1, 2, 4, 8].into_iter().flat_map(move |tp| {
        let all = if engine == Engine::Sglang { [1, tp.min(2), tp] } else { [1, 2, 2] };
        BTreeSet::from(all).into_iter().map(move |dp| (tp, dp))
    });
    sizes.flat_map(|(tp, dp)| [(tp, dp, false), (tp, dp, true)])
}

/// The sizes of a family's tasks, as the engine's answer lists them.
fn planned(job: &Job, family: Family, sizes: &[&str]) -> Result<Value, String> {
    let mut job = job.clone();
    job.family = Some(family);
    let tasks = match tiletune::plan(&job).map_err(|error| error.to_string()) {
        Err(reason) if reason.contains("runs none of this model's linear layers") => Vec::new(),
        plan => plan?.tasks,
    };
    let sizes = tasks.iter().map(|task| Value::from_iter(sizes.iter().map(|&size| task.shape[size].clone())));
    Ok(sorted(sizes))
}

fn sorted(list: impl Iterator<Item = Value>) -> Value {
    list.map(|item| item.to_string()).collect::<BTreeSet<_>>().into_iter().collect()
}

fn hold_to(engine: Engine, releases: &[&str]) {
    let (rig, folder) = (Rig::new(), workspace().join("../shared/data/models"));
    let expected = rig.read(folder.join("expected.json").to_str().unwrap());
    let (mut questions, mut jobs) = (Vec::new(), Vec::new());
    for (name, model) in expected["models"].as_object().unwrap() {
        let (moe, whole) = (&model["moe"], &model["moe"]["vllm"]["tp1"]);
        let experts = moe.is_object().then(|| json!([whole["E"], whole["top_k"], moe["hidden"], whole["N"]]));
        for (tp, dp, ep) in layouts(engine) {
            let layout = json!({"tp": tp, "dp": dp, "ep": ep, "layers": LAYERS});
            questions
                .push(json!({"config": folder.join(name).join("config.json"), "layout": layout, "experts": experts}));
            let mut job = Job::default();
            (job.engine, job.device_name, job.triton_version) = (Some(engine), Some(H100.into()), Some("3.9.0".into()));
            (job.model, job.python) = (Some(folder.join(name).display().to_string()), "none".into());
            (job.tp_size, job.dp_size, job.expert_parallel) = (Some(tp), dp, ep);
            job.overrides.num_layers = Some(LAYERS);
            job.dp_attention = engine == Engine::Sglang && dp > 1;
            job.dtype = if model["quant"] == "mxfp4" { Precision::Bf16 } else { Precision::Auto };
            jobs.push((format!("{name} {layout}"), job, experts.is_some()));
        }
    }
    rig.write("questions.json", json!(questions).to_string());
    let mut python = rig.program(variable("TILETUNE_TEST_PYTHON").to_str().unwrap());
    python.arg("-B").arg(workspace().join("crates/cli/tests/cli/layouts/servers.py"));
    python.args(releases.iter().map(|release| package(release)));
    let answers = Ran::of(python.stdin(File::open(rig.path("questions.json")).unwrap())).succeeded().json();
    assert_eq!(items(&answers).len(), jobs.len());

    let (mut faults, mut built) = (Vec::new(), 0);
    for ((case, job, is_moe), answer) in jobs.iter().zip(items(&answers)) {
        let linear = planned(job, Family::W8a8Block, &["N", "K"]);
        let experts = match is_moe {
            true => planned(job, Family::FusedMoe, &["E", "width", "hidden", "top_k", "block_shape"]),
            false => Ok(json!([])),
        };
        let agrees = |ours: &Result<Value, String>, part| {
            ours.as_ref().is_ok_and(|ours| *ours == sorted(items(&answer[part]).iter().cloned()))
        };
        let is_right = match answer.get("refusal") {
            Some(_) => linear.is_err() || experts.is_err(),
            None => agrees(&linear, "linear") && agrees(&experts, "experts"),
        };
        built += usize::from(answer["linear"].is_array());
        faults.extend((!is_right).then(|| format!("{case}: {answer}, but planned {linear:?} and {experts:?}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(built > jobs.len() / 2, "the engine built only {built} of {}", jobs.len());
}

#[test]
#[ignore = "needs ../shared, the engines' wheels and Python"]
fn every_layout_is_planned_as_vllm_builds_it() {
    hold_to(Engine::Vllm, &[VLLM, "vllm-0.26.0"]);
}

#[test]
#[ignore = "needs ../shared, the engines' wheels and Python"]
fn every_layout_is_planned_as_sglang_builds_it() {
    hold_to(Engine::Sglang, &[SGLANG]);
}
