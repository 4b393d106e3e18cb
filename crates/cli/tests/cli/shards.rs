//! Several GPUs, shards and merging.

use std::collections::BTreeMap;

use serde_json::json;

use crate::mock::{Deed, H100, Scenario};
use crate::rig::{Rig, W8A8, W8A8_FILE, column, compiled, items};

const SHAPES: &str = "--shape 128x512,256x512,384x512,512x512,640x512 --batch-size 1,2 --budget 5";

fn gpus(names: &[&str]) -> Scenario {
    Scenario { gpus: names.iter().map(|&name| name.into()).collect(), ..Scenario::default() }
}

#[test]
fn gpus_of_the_first_kind_share_the_shapes_and_one_compiler() {
    let (one, rig) = (Rig::new(), Rig::with(gpus(&[H100, "NVIDIA A100", H100, H100])));
    let tune = format!("tune w8a8-block {SHAPES}");
    one.json(&tune);
    let ran = rig.run(&format!("{tune} --json")).succeeded();
    assert!(ran.err.contains("warning: GPU 1 (NVIDIA A100) of another kind left out"), "{}", ran.err);
    assert_eq!((items(&ran.json()["results"]).len(), rig.keys("tuned")), (5 * 2, one.keys("tuned")));

    let (deeds, mut homes) = (rig.take_deeds(), BTreeMap::new());
    for deed in &deeds {
        if let Deed::Measured { gpu, task, .. } = deed {
            assert_eq!(homes.entry(task).or_insert(*gpu), gpu, "a shape stays on one GPU");
        }
    }
    assert_eq!([0, 1, 2, 3].map(|gpu| homes.values().any(|&home| home == gpu)), [true, false, true, true]);
    let tiles = compiled(&deeds);
    assert!((0..tiles.len()).all(|at| !tiles[..at].contains(&tiles[at])), "{tiles:?}");
}

#[test]
fn gpus_that_write_one_file_keep_each_others_shapes() {
    let rig = Rig::with(gpus(&[H100; 4]));
    rig.json(&format!("tune mot --engine vllm-omni --engine-path vllm {SHAPES}"));
    assert_eq!(rig.json("merge tuned --save-dir copy")["files"][0]["measured"], 5 * 2);
}

#[test]
fn shards_merge_to_the_files_and_keys_of_a_single_run() {
    for job in [
        format!("w8a8-block {SHAPES}"),
        format!("mot --engine vllm-omni {SHAPES}"),
        "fused-moe --engine sglang --model Mixtral-8x7B --batch-size 1,2 --budget 4".into(),
    ] {
        let (rig, tune) = (Rig::new(), format!("tune {job} --engine-path vllm"));
        let single = rig.json(&tune);
        let shards = [0, 1, 2].map(|index| rig.json(&format!("{tune} --shard {index}/3 --save-dir {index}")));
        let merged = rig.json("merge 2 0 1 --save-dir merged");

        let results: Vec<_> = shards.iter().flat_map(|shard| items(&shard["results"])).collect();
        let measured: u64 = items(&merged["files"]).iter().map(|file| file["measured"].as_u64().unwrap()).sum();
        assert_eq!([results.len(), measured as usize], [items(&single["results"]).len(); 2]);
        let sorted = |folder| {
            let mut files = rig.keys(folder);
            files.values_mut().for_each(|keys| keys.sort());
            files
        };
        assert_eq!(sorted("merged"), sorted("tuned"));

        // The merged folder is as good as one run's: nothing is left to do in it.
        let resumed = rig.json(&format!("{tune} --save-dir merged"));
        assert!(items(&resumed["tasks"]).iter().all(|task| task["configs"] == 0), "{resumed}");
        assert!(items(&resumed["results"]).iter().all(|result| results.contains(&result)));
    }
}

#[test]
fn a_merge_does_not_mix_devices_kernels_compilers_or_dtypes() {
    for (other, flags, fact) in [
        (gpus(&["NVIDIA H200"]), "", "device NVIDIA H200"),
        (Scenario { kernel: "second".into(), ..Scenario::default() }, "", "kernel"),
        (Scenario { triton: Some("3.8.0".into()), ..Scenario::default() }, "", "triton 3.8.0"),
        (Scenario::default(), "--out-dtype float32", "shape"),
    ] {
        let (rig, tune) = (Rig::new(), "tune w8a8-block --shape 512x1024 --budget 3 --device-name GPU");
        rig.json(&format!("{tune} --batch-size 1 --save-dir a"));
        rig.stage(other);
        rig.json(&format!("{tune} --batch-size 2 --save-dir b {flags}"));
        rig.run("merge a b").failed(1, &format!("left out: it was measured with {fact}"));
        assert_eq!(
            [rig.files("tuned", "json"), rig.files("tuned", "jsonl")],
            [rig.files("a", "json"), rig.files("a", "jsonl")]
        );
    }
}

#[test]
fn a_copy_that_was_tuned_again_replaces_its_original_and_is_not_undone_by_it() {
    let rig = Rig::new();
    rig.json(&format!("tune {W8A8} --save-dir old"));
    rig.json("merge old --save-dir new");
    rig.stage(Scenario { triton: Some("3.8.0".into()), ..Scenario::default() });
    let newer = rig.json(&format!("tune {W8A8} --save-dir new"));
    for (sources, folder) in [("old new", "a"), ("new old", "b")] {
        rig.json(&format!("merge {sources} --save-dir {folder}"));
        let resumed = rig.json(&format!("tune {W8A8} --save-dir {folder}"));
        assert_eq!((&resumed["results"], column(&resumed["tasks"], "configs")), (&newer["results"], json!([0])));
        assert_eq!(rig.read(&format!("{folder}/{W8A8_FILE}")), rig.read(&format!("new/{W8A8_FILE}")));
    }
}

#[test]
fn a_file_with_no_journal_beats_all_but_measured_entries() {
    let rig = Rig::new();
    let measured = rig.json(&format!("tune {W8A8} --save-dir own"))["results"][0].clone();
    let key = measured["batch_size"].to_string();
    for (folder, mark) in [("old", 1), ("new", 2)] {
        let entry = json!({"BLOCK_SIZE_M": mark});
        rig.write(&format!("{folder}/{W8A8_FILE}"), json!({&key: entry, "3072": entry}).to_string());
    }
    for (order, mark) in [("own old new", 2), ("new old own", 1)] {
        rig.json(&format!("merge {order} --save-dir {mark}"));
        let merged = rig.read(&format!("{mark}/{W8A8_FILE}"));
        assert_eq!([&merged[&key], &merged["3072"]["BLOCK_SIZE_M"]], [&measured["config"], &json!(mark)], "{order}");
    }
}
