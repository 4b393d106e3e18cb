//! Our launches, beside those of vLLM's own launchers.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tiletune_launch::{Arg, Call, Dtype, Kernel, Target};
use tiletune_space::GpuLimits;
use tiletune_tunecfg::{Layout, LoraKernel};
use tiletune_vllm_lora::{Config, Experts, Layer, PARTS};

fn variable(name: &str) -> PathBuf {
    std::env::var_os(name).unwrap_or_else(|| panic!("{name} is not set; see docs/contributing.md")).into()
}

fn shown(arg: &Arg) -> Value {
    match arg {
        Arg::Int(number) | Arg::Varying(number) => json!(number),
        Arg::Bool(on) => json!(on),
        Arg::Float(number) => json!(number),
        Arg::Tensor(tensor) => {
            let values = tensor.values.as_ref().map_or(Vec::new(), |lists| lists().remove(0));
            json!({"dtype": tensor.dtype().name(), "values": values})
        }
        Arg::None => Value::Null,
        Arg::Descriptor { shape, block, .. } => json!({"shape": shape, "block": block}),
        other => panic!("these kernels take no {other:?}"),
    }
}

/// Each token's adapter, from the lists that a call has.
fn mapping(call: &Call, tokens: u32) -> Vec<i64> {
    let list = |name| serde_json::from_value::<Vec<i64>>(shown(call.get(name).unwrap())["values"].take()).unwrap();
    let groups = list("lora_ids").into_iter().zip(list("num_tokens_per_lora"));
    let sorted = groups.flat_map(|(adapter, count)| std::iter::repeat_n(adapter, count as usize));
    let mut mapping = vec![i64::MIN; tokens as usize];
    for (token, adapter) in list("token_indices_sorted_by_lora_ids").into_iter().zip(sorted) {
        mapping[token as usize] = adapter;
    }
    mapping
}

fn launched_by_vllm(minor: u64, cases: &[Value]) -> Vec<Value> {
    let mut python = Command::new(variable("TILETUNE_TEST_TORCH"));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/launcher.py"));
    python.arg(variable("TILETUNE_TEST_ENGINES").join(format!("vllm-0.{minor}.0/vllm")));
    let mut python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    serde_json::to_writer(std::io::BufWriter::new(python.stdin.take().unwrap()), &cases).unwrap();
    serde_json::from_slice(&python.wait_with_output().unwrap().stdout).unwrap()
}

#[test]
#[ignore = "needs the engines' wheels and torch"]
fn every_argument_is_the_one_that_vllm_passes() {
    for minor in [26, 30, 35] {
        let (mut cases, mut calls, random) = (Vec::new(), Vec::new(), &mut fastrand::Rng::with_seed(minor));
        for index in 0..60 {
            let layer = Layer {
                kernel: [LoraKernel::Shrink, LoraKernel::Expand][index % 2],
                input: random.choice([200, 1024, 4096]).unwrap(),
                slices: random.choice([vec![520], vec![768, 768], vec![512, 128, 128]]).unwrap(),
                rank: random.choice([1, 8, 16, 64]).unwrap(),
                adapters: random.choice([1, 3, 20]).unwrap(),
                dtype: Dtype::Bf16,
                adds: random.bool(),
                caps_split: minor >= 35,
                caps_stages: minor >= 33,
            };
            let (target, tokens) = (Target::new(GpuLimits::h100()), random.choice([1, 17, 127, 128, 777]).unwrap());
            let space = layer.space(&target);
            let tuned =
                (index % 4 < 2).then(|| space.config(&random.choice(space.points().collect::<Vec<_>>()).unwrap()));
            let config = tuned.unwrap_or(Config::untuned(layer.kernel, layer.slices.len(), tokens));
            let call = layer.plan(&target, tokens, &config).calls.remove(0);
            let Layer { kernel, input, ref slices, rank, adapters, adds, .. } = layer;
            cases.push(json!({
                "kernel": kernel, "input": input, "slices": slices, "rank": rank, "adapters": adapters, "adds": adds,
                "entry": tuned, "mapping": mapping(&call, tokens),
            }));
            calls.push((layer, call));
        }

        let launches = launched_by_vllm(minor, &cases);
        assert_eq!(launches.len(), calls.len());

        for (mut theirs, (layer, call)) in launches.into_iter().zip(calls) {
            let mut ours =
                json!({"grid": call.grid, "num_warps": call.warps, "num_stages": call.stages, "num_ctas": 1});
            call.args.iter().for_each(|(name, arg)| ours[name] = shown(arg));
            if layer.slices.len() > 1 {
                // Addresses differ, and our slices of B lie side by side.
                theirs["lora_ptr"]["values"] = json!([]);
                if layer.kernel == LoraKernel::Expand {
                    theirs["ls_d0_ptr"] = ours["ls_d0_ptr"].clone();
                }
            }
            assert_eq!(ours, theirs, "0.{minor}.0: {layer:?}");
        }
    }
}

#[test]
#[ignore = "needs the engines' wheels and torch"]
fn every_argument_for_the_experts_is_the_one_that_vllm_passes() {
    for minor in [26, 30, 35] {
        let (mut cases, mut plans, random) = (Vec::new(), Vec::new(), &mut fastrand::Rng::with_seed(minor));
        while cases.len() < 60 {
            let shards = random.choice([None, None, None, Some(2)]).unwrap();
            let layer = Experts {
                part: PARTS[0],
                experts: random.choice([[8, 8], [64, 64], [8, if shards.is_some() { 8 } else { 32 }]]).unwrap(),
                top_k: random.choice([2, 6]).unwrap(),
                hidden: random.choice([512, 1040]).unwrap(),
                width: random.choice([96, 768]).unwrap(),
                gated: random.bool(),
                rank: random.choice([8, 16, 64]).unwrap(),
                adapters: random.choice([1, 5]).unwrap(),
                dtype: Dtype::Bf16,
                adds: shards.is_some() || random.bool(),
                shards,
                most_apart: if minor >= 34 { 64 } else { 0 },
                leader: None,
            };
            let tokens = random.choice([1, 3, 17, 64, 65, 777]).unwrap();
            if !layer.reads_entry(tokens) {
                continue;
            }
            let entries = PARTS.map(|part| Experts { part, ..layer.clone() }.default_entry(tokens));
            let spelt = |key: &str| key.replace("block_", "block_size_").to_uppercase();
            let spelt: Vec<Value> = entries
                .iter()
                .map(|entry| entry.iter().map(|(key, value)| (spelt(key), value.clone())).collect())
                .collect();
            let Experts { experts, top_k, hidden, width, gated, rank, adapters, adds, .. } = layer;
            cases.push(json!({
                "experts": experts, "top_k": top_k, "hidden": hidden, "width": width, "gated": gated, "rank": rank,
                "adapters": adapters, "adds": adds, "shards": shards, "tokens": tokens, "entries": spelt,
            }));
            plans.push(layer.plan(&Target::new(GpuLimits::h100()), tokens, &entries[0].to_typed().unwrap()));
        }
        for ((theirs, plan), case) in launched_by_vllm(minor, &cases).iter().zip(plans).zip(&cases) {
            assert_eq!(theirs.as_array().unwrap().len(), plan.calls.len(), "{case}");
            for (theirs, call) in theirs.as_array().unwrap().iter().zip(plan.calls) {
                let options = json!({"grid": call.grid, "num_warps": call.warps, "num_stages": call.stages});
                for (name, value) in theirs.as_object().unwrap() {
                    let mut ours = options.get(name).cloned().unwrap_or_else(|| shown(call.get(name).expect(name)));
                    if let Some(values) = ours.get_mut("values") {
                        *values = json!([]);
                    }
                    // Our slices of B lie side by side.
                    let is_of_b =
                        name.starts_with("stride_B_") || theirs["IS_PRIMARY"] == false && name.starts_with("stride_b");
                    let is_wider = is_of_b
                        && call.grid[1] == 2
                        && ["_lora", "_expert", "_bl", "_be"].iter().any(|end| name.ends_with(end));
                    let value = if is_wider { json!(2 * value.as_u64().unwrap()) } else { value.clone() };
                    assert_eq!(ours, value, "{name} of {} in 0.{minor}.0: {case}", call.function);
                }
            }
        }
    }
}
