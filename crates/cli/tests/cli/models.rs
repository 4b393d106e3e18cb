//! `plan` on published models, against shapes worked out from the engines' source.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::rig::{Ran, Rig, items, workspace};

fn folder() -> PathBuf {
    workspace().join("../shared/data/models")
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// Plans each of `layouts`, and gives those that the engine takes to `check` with their tasks. The rest must be refused.
fn plan_each(rig: &Rig, model: &str, flags: &str, layouts: &Value, check: impl Fn(&Value, &[Value], &str)) -> usize {
    let path = Some(folder().join(model)).filter(|path| path.is_dir()).unwrap_or(model.into());
    let one = |(layout, expected): (&String, &Value)| {
        let (ranks, case) = (&layout[2..], format!("{model} {layout} {flags}"));
        let groups = if layout.starts_with("ep") { ranks } else { "1" };
        let mut plan = rig.command(&format!("plan {flags} --tp-size {ranks} --ep-size {groups} --json"));
        plan.args(["--device-name", "Some GPU", "--triton-version", "3.9.0", "--model"]).arg(&path);
        // Neither a GPU nor an engine may be asked.
        let ran = Ran::of(plan.env("TILETUNE_WORKER", "none").env("PATH", "none"));
        eprintln!("{case}");
        match expected.get("error") {
            Some(_) => ran.refused(1, ""),
            None => check(expected, items(&ran.succeeded().json()["tasks"]), &case),
        }
    };
    fields(layouts).map(one).count()
}

fn files(tasks: &[Value]) -> BTreeSet<String> {
    tasks.iter().map(|task| task["file"].as_str().unwrap().to_owned()).collect()
}

fn for_each_model(check: impl Fn(&Rig, &str, &Value) -> usize) -> usize {
    let rig = Rig::new();
    let expected = rig.read(folder().join("expected.json").to_str().unwrap());
    fields(&expected["models"]).map(|(name, model)| check(&rig, name, model)).sum()
}

#[test]
#[ignore = "needs ../shared"]
fn moe_files() {
    let on = |engine: &'static str, folder: &'static str| {
        for_each_model(|rig, name, model| {
            // The rows of a model with FP4 experts are those of a 16-bit copy.
            let copy = if model["quant"] == "mxfp4" { "--dtype bf16" } else { "" };
            plan_each(
                rig,
                name,
                &format!("fused-moe --engine {engine} {copy}"),
                &model["moe"][engine],
                |key, tasks, case| {
                    let file = format!("{folder}{}", key["file"].as_str().unwrap().replace("{device}", "Some_GPU"));
                    let other =
                        key.get("E_other_ranks").map(|e| file.replace(&format!("E={},", key["E"]), &format!("E={e},")));
                    let (down, up): (BTreeSet<_>, _) =
                        files(tasks).into_iter().partition(|file| file.ends_with("_down.json"));
                    assert_eq!(up, other.into_iter().chain([file]).collect(), "{case}");
                    let paired = up.iter().map(|file| file.replace(".json", "_down.json")).collect();
                    assert!(if engine == "sglang" { down == paired } else { down.is_subset(&paired) }, "{case}");

                    let shape = &tasks[0]["shape"];
                    for size in ["E", "N", "top_k", "dtype", "block_shape"] {
                        assert_eq!(shape[size], key[size], "{case}: {size}");
                    }
                    assert_eq!([&shape["hidden"], &shape["gated"]], [&model["moe"]["hidden"], &model["moe"]["gated"]]);
                },
            )
        })
    };
    assert!(on("vllm", "") + on("sglang", "configs/triton_3_9_0/") >= 175);
}

#[test]
#[ignore = "needs ../shared"]
fn w8a8_shapes() {
    let on = |engine: &'static str, block: &'static str| {
        for_each_model(|rig, name, model| {
            let mut rows = model["linear"].clone();
            if engine == "sglang" && name.starts_with("gpt-oss") {
                rows = fields(&rows)
                    .map(|(layout, _)| (layout, json!({"error": "its attention stays in 16 bits"})))
                    .collect();
            }
            // The rows have the shared expert's layers, which SGLang does not run once it has fused them.
            let flags = format!("w8a8-block --engine {engine} --disable-shared-experts-fusion");
            plan_each(rig, name, &flags, &rows, |layers, tasks, case| {
                let file = |(_, shape): (_, &Value)| {
                    format!(
                        "N={},K={},device_name=Some_GPU,dtype=fp8_w8a8,block_shape={block}.json",
                        shape[0], shape[1]
                    )
                };
                assert_eq!(files(tasks), fields(layers).map(file).collect(), "{case}");
            })
        })
    };
    assert!(on("vllm", "[128,128]") + on("sglang", "[128, 128]") >= 190);
}

#[test]
#[ignore = "needs ../shared"]
fn lora_files() {
    let checked = for_each_model(|rig, name, model| {
        plan_each(rig, name, "lora-csgmv --engine sglang --rank 64", &model["lora"], |layers, tasks, case| {
            let both = |(_, layer): (_, &Value)| {
                [("shrink", &layer["shrink_K"]), ("expand", &layer["expand_dim"])].map(|(kernel, k)| {
                    let slices = items(&layer["slices"]).len();
                    format!("csgmv_configs/triton_3_9_0/lora_{kernel},K={k},R=64,S={slices},device=Some_GPU.json")
                })
            };
            assert_eq!(files(tasks), fields(layers).flat_map(both).collect(), "{case}");
        })
    });
    assert!(checked >= 80, "{checked}");
}

#[test]
#[ignore = "needs ../shared"]
fn mot_shapes() {
    let rig = Rig::new();
    let bagel = &rig.read(folder().join("expected.json").to_str().unwrap())["mot"]["BAGEL-7B-MoT"];
    let checked = plan_each(&rig, "BAGEL-7B-MoT", "mot --engine vllm-omni", &bagel["linear"], |layers, tasks, case| {
        let shapes: Vec<_> = tasks.iter().map(|task| json!([task["shape"]["N"], task["shape"]["K"]])).collect();
        let expected = items(&bagel["mot_kernel_layers"]).iter().map(|layer| layers[layer.as_str().unwrap()].clone());
        assert_eq!(shapes, expected.collect::<Vec<_>>(), "{case}");
        assert_eq!(files(tasks), ["device_name=SomeGPU,dtype=w16a16.json".into()].into());
    });
    assert_eq!(checked, 4);
}
