//! The engines judge our files: their own functions must find each one, and take our entry at every batch size.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tiletune::{ConfigFile, Section};

use crate::mock::{H100, Scenario};
use crate::rig::{Ran, Rig, items, variable, walk, workspace};

pub const VLLM: &str = "vllm-0.35.0";
pub const SGLANG: &str = "sglang-1.0.1";
const OLD_SGLANG: &str = "sglang-0.5.12";
pub const OMNI: &str = "vllm_omni-0.30.0";

pub fn package(release: &str) -> PathBuf {
    variable("TILETUNE_TEST_ENGINES").join(release).join(release.split('-').next().unwrap())
}

/// One table, and what a server knows when it looks for it.
#[derive(Clone)]
struct Case {
    folder: PathBuf,
    file: PathBuf,
    family: String,
    device: String,
    shape: Value,
}

fn judge(rig: &Rig, release: &str, cases: &[Case]) {
    let (mut questions, mut expected) = (Vec::new(), Vec::new());
    for Case { folder, file, family, device, shape } in cases {
        let size = |name| shape[name].as_u64().unwrap() as u32;
        let section = match family.as_str() {
            "mot" => Some(Section::new(size("K"), size("N"))),
            "vllm-lora" if shape["E"].is_number() => {
                let is_first = shape["kernel"].as_str().unwrap().starts_with("w13");
                Some(Section::of_lora(1, 1 + u32::from(is_first), 1, 1).of_experts(1))
            }
            "vllm-lora" => Some(Section::of_lora(size("max_loras") + 1, size("S"), size("K"), size("N"))),
            _ => None,
        };
        let config = ConfigFile::read(folder.join(file)).unwrap();
        let table = config.table(section.as_ref()).unwrap();
        // A nearest-key rule can change its answer only at a key or about the midpoint of two.
        let keys = table.batch_sizes();
        let midpoints = keys.windows(2).flat_map(|pair| [0, 1, 2].map(|step| pair[0].midpoint(pair[1]) + step - 1));
        let sizes: Vec<u32> = keys.iter().copied().chain(midpoints).chain([1, 1 << 20]).collect();
        expected.push(sizes.iter().map(|&size| (size, json!(table.lookup(size)))).collect::<Vec<_>>());
        questions.push(json!({
            "folder": folder, "family": family, "device": device, "shape": shape, "batch_sizes": sizes,
            "triton": "3.9.0", "stand_in": rig.path("package"),
        }));
    }
    rig.write("questions.json", json!(questions).to_string());
    let mut python = rig.program(variable("TILETUNE_TEST_PYTHON").to_str().unwrap());
    python.arg(workspace().join("crates/cli/tests/cli/judge.py")).arg(package(release));
    let answers = Ran::of(python.stdin(File::open(rig.path("questions.json")).unwrap())).succeeded().json();
    assert_eq!(items(&answers).len(), cases.len());
    for ((answers, expected), case) in items(&answers).iter().zip(expected).zip(cases) {
        for (answer, (size, entry)) in items(answers).iter().zip(expected) {
            assert_eq!(*answer, entry, "{release} at {size} in {}", case.folder.join(&case.file).display());
        }
    }
}

/// Tunes each job on mock GPUs, with the release's real kernel signatures and shipped files, and has both
/// the save folder and the installed one judged.
fn tuned_files_load(release: &str, jobs: &[String]) {
    let (rig, mut cases) = (Rig::new(), Vec::new());
    for (index, job) in jobs.iter().enumerate() {
        let device = [H100, "NVIDIA H200 NVL", "NVIDIA A800-SXM4-80GB"][index % 3];
        rig.stage(Scenario { gpus: vec![device.into()], ..Scenario::default() });
        let engine = release.split('-').next().unwrap();
        let mut tune = rig.command(&format!("tune {job} --engine {engine} --budget 5 --save-dir {index} --json"));
        tune.arg("--engine-path").arg(package(release)).env("MOCK_REAL_PYTHON", variable("TILETUNE_TEST_PYTHON"));
        tune.env("TILETUNE_NVRTC", crate::rig::nvrtc_folder());
        for task in items(&Ran::of(&mut tune).succeeded().json()["tasks"]) {
            let mut shape = task["shape"].clone();
            // The format is taken from the flags, since the task's own word on it is the one in the file name.
            let scheme = job.split_whitespace().find(|word| word.contains("_w8a") || word.contains("_w4a"));
            (shape["scheme"], shape["per_channel"]) = (json!(scheme), json!(job.contains("--per-channel-quant")));
            let (file, family) = (task["file"].as_str().unwrap().into(), task["family"].as_str().unwrap().into());
            cases.push(Case { folder: rig.path(index.to_string()), file, family, device: device.into(), shape });
        }
        // W8A8 files would change the package, which other tests read.
        if !job.starts_with("w8a8") {
            let mut install = rig.command(&format!("install {index} --to installed-{index} --triton-version 3.9.0"));
            Ran::of(install.arg("--engine-path").arg(package(release))).succeeded();
            let dtype = if job.contains("int8_w8a8") { "int8_w8a8" } else { "auto" };
            rig.json(&format!("check installed-{index} --engine {engine} --dtype {dtype}"));
            let moved = |case: &Case| Case {
                folder: rig.path(format!("installed-{index}")),
                file: case.file.to_str().unwrap().replace("triton_3_6_0", "triton_3_9_0").into(),
                ..case.clone()
            };
            let own = cases.iter().filter(|case| case.folder == rig.path(index.to_string()));
            cases.extend(own.map(moved).collect::<Vec<_>>());
        }
    }
    assert!(cases.len() >= jobs.len());
    judge(&rig, release, &cases);
}

fn moe_and_w8a8() -> Vec<String> {
    let moe = [
        "Mixtral-8x7B -tp 2",
        "Mixtral-8x7B -tp 4 --dtype fp8_w8a8",
        "Mixtral-8x7B -tp 8 --ep-size 8 --dtype fp16",
        "DeepSeek-V3 -tp 8 --dtype fp8_w8a8",
        "Qwen3-30B-A3B --dtype fp8_w8a8 --per-channel-quant",
        "Qwen3-30B-A3B --dtype int8_w8a8 --per-channel-quant",
        "Qwen3-30B-A3B --dtype int8_w8a16",
        "Qwen3-30B-A3B --dtype int4_w4a16",
        "Qwen3-30B-A3B -tp 4 --dtype fp8_w8a8 --block-n 128 --block-k 128",
    ];
    let moe = moe.map(|model| format!("fused-moe --batch-size 1,100 --model {model}"));
    let w8a8 = ["4608x7168,576x7168", "512x1024 --block-n 64 --block-k 64", "4096x512"];
    moe.into_iter().chain(w8a8.map(|shape| format!("w8a8-block --batch-size 1,100 --shape {shape}"))).collect()
}

#[test]
#[ignore = "needs the engines' wheels and Python"]
fn vllm_takes_our_entries() {
    tuned_files_load(VLLM, &moe_and_w8a8());
}

#[test]
#[ignore = "needs the engines' wheels and Python"]
fn vllm_takes_our_lora_entries() {
    let jobs = ["Qwen3-0.6B --rank 64", "Qwen3-0.6B -tp 2 --max-loras 4", "Mixtral-8x7B --rank 8"];
    let jobs = jobs.map(|flags| format!("vllm-lora --batch-size 1,100 --model {flags}"));
    ["vllm-0.26.0", VLLM].into_iter().for_each(|release| tuned_files_load(release, &jobs));
}

#[test]
#[ignore = "needs the engines' wheels and Python"]
fn sglang_takes_our_entries() {
    let lora = ["16", "32"].map(|size| format!("lora-csgmv --model Qwen3-0.6B --rank 64 --chunk-sizes {size}"));
    let jobs = [moe_and_w8a8(), lora.into()].concat();
    tuned_files_load(SGLANG, &jobs);
    tuned_files_load(OLD_SGLANG, &jobs);
}

#[test]
#[ignore = "needs the engines' wheels and Python"]
fn vllm_omni_takes_our_entries() {
    tuned_files_load(
        OMNI,
        &["", "-tp 2 --dtype fp8_w8a8", "-tp 4"].map(|flags| format!("mot --batch-size 1,3 {flags}")),
    );
}

/// The tables of a file that the project ships for the H100, with the release that reads them. Native files have none.
fn shipped_cases(path: &Path) -> Vec<(&'static str, Case)> {
    let name = path.file_stem().unwrap().to_str().unwrap();
    let (name, down) = name.strip_suffix("_down").map_or((name, false), |name| (name, true));
    let tag = |key: &str| name.split(',').find_map(|part| part.strip_prefix(key)?.strip_prefix('='));
    let size = |key| tag(key).map(|size| size.parse::<u32>().unwrap());
    let block = name.find('[').zip(name.find(']')).map(|(start, end)| &name[start..=end]);
    let block_shape = block.map(|block| serde_json::from_str::<Value>(block).unwrap());
    let versioned = path.parent().unwrap().file_name().unwrap().to_str().unwrap().starts_with("triton_");
    let release = if versioned || name.contains(", ") { SGLANG } else { VLLM };

    let (release, family, shapes) = match name.split(['=', ',']).next().unwrap() {
        "E" => {
            let width =
                size("N").unwrap() * if release == SGLANG && tag("dtype") == Some("int4_w4a16") { 2 } else { 1 };
            let shape = json!({
                "E": size("E"), "width": width, "scheme": tag("dtype"), "block_shape": block_shape,
                "per_channel": tag("per_channel_quant").is_some(), "down": down,
            });
            (release, "fused-moe", vec![shape])
        }
        "N" => (release, "w8a8-block", vec![json!({"N": size("N"), "K": size("K"), "block_shape": block_shape})]),
        lora @ ("lora_shrink" | "lora_expand") => {
            (SGLANG, "lora-csgmv", vec![json!({"kernel": lora[5..], "K": size("K"), "R": size("R"), "S": size("S")})])
        }
        "device_name" => {
            let config = ConfigFile::read(path).unwrap();
            let sections = config.tables().filter_map(|(section, _)| section);
            (OMNI, "mot", sections.map(|at| json!({"N": at.n, "K": at.k, "dtype": tag("dtype")})).collect())
        }
        other => {
            assert!(other.starts_with("tiletune-"), "no engine has a file named {name}");
            return Vec::new();
        }
    };
    let folder = path.ancestors().nth(if versioned { 3 } else { 1 }).unwrap();
    let file = path.strip_prefix(folder).unwrap();
    let device = if name.contains("H200") { "NVIDIA H200" } else { H100 };
    let case =
        |shape| Case { folder: folder.into(), file: file.into(), family: family.into(), device: device.into(), shape };
    shapes.into_iter().map(|shape| (release, case(shape))).collect()
}

#[test]
#[ignore = "needs the engines' wheels and Python"]
fn the_engines_take_the_entries_in_configs() {
    let files = walk(&workspace().join("configs"));
    let files = files.iter().filter(|path| path.extension().is_some_and(|extension| extension == "json"));
    let mut by_release: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (release, case) in files.flat_map(|path| shipped_cases(path)) {
        by_release.entry(release).or_default().push(case);
    }
    assert!(!by_release.is_empty(), "configs/ holds no engine file");
    by_release.iter().for_each(|(release, cases)| judge(&Rig::new(), release, cases));
}
