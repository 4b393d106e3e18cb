//! `install`, `--undo`, `merge` and `report`, beside each other and against a kill or a full disk.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{fs, thread};

use rustix::process::Signal;
use serde_json::json;

use crate::kills::with_room_for;
use crate::rig::{CPU, Rig, Running, W8A8, W8A8_FILE};

const ROUNDS: usize = 12;
const SITE: &str = "--engine vllm --to site --device-name NVIDIA_H200";

fn moe(width: u32) -> String {
    format!("E=8,N={width},device_name=NVIDIA_H200.json")
}

fn table(size: u32) -> String {
    json!({size.to_string(): {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}})
        .to_string()
}

/// Everything below a folder: a link's target, a file's text, or nothing for a folder.
fn tree(folder: &Path) -> BTreeMap<PathBuf, String> {
    let below = |path: PathBuf| {
        let target = fs::read_link(&path).map(|target| target.display().to_string());
        let held = target.or_else(|_| fs::read_to_string(&path)).unwrap_or_default();
        tree(&path).into_iter().chain([(path, held)])
    };
    fs::read_dir(folder).into_iter().flatten().flat_map(|entry| below(entry.unwrap().path())).collect()
}

/// Kills a command at a random point of the time that it takes.
fn kill(rig: &Rig, command: &str, seconds: f64, random: &mut fastrand::Rng) {
    let run = Running::start(&mut rig.command(command));
    thread::sleep(std::time::Duration::from_secs_f64(seconds * random.f64()));
    run.signal(Signal::KILL);
}

fn seconds(rig: &Rig, command: &str) -> f64 {
    let start = Instant::now();
    rig.json(command);
    start.elapsed().as_secs_f64()
}

/// Save folders `a` and `b`, which share files with each other and with the folder `site`.
fn crowded() -> Rig {
    let rig = Rig::new();
    for (folder, size, widths) in [("site", 1, 1..4), ("a", 2, 2..6), ("b", 4, 3..8)] {
        widths.for_each(|width| rig.write(&format!("{folder}/{}", moe(width)), table(size)));
    }
    rig
}

#[test]
fn two_installs_at_once_keep_every_entry_and_original() {
    let rig = crowded();
    let before = tree(&rig.path("site"));
    for _ in 0..ROUNDS / 2 {
        let runs = ["a", "b"].map(|folder| Running::start(&mut rig.command(&format!("install {folder} {SITE}"))));
        runs.into_iter().for_each(|run| drop(run.wait().succeeded()));
        assert_eq!(rig.keys("site")[&moe(3)], ["1", "2", "4"]);
        rig.json(&format!("install --undo {SITE}"));
        assert_eq!(tree(&rig.path("site")), before);
    }
}

#[test]
fn a_killed_install_or_undo_ends_as_if_left_alone() {
    let (rig, mut random) = (crowded(), fastrand::Rng::with_seed(0));
    let (before, install, undo) =
        (tree(&rig.path("site")), format!("install a {SITE}"), format!("install --undo {SITE}"));
    let (install_s, installed) = (seconds(&rig, &install), rig.files("site", "json"));
    let undo_s = seconds(&rig, &undo);
    for _ in 0..ROUNDS {
        kill(&rig, &install, install_s, &mut random);
        if random.bool() {
            rig.json(&install);
            assert_eq!(rig.files("site", "json"), installed);
        }
        kill(&rig, &undo, undo_s, &mut random);
        rig.json(&undo);
        assert_eq!(tree(&rig.path("site")), before);
    }
}

#[test]
fn undo_restores_links_and_removes_the_folders_that_were_made() {
    let rig = crowded();
    symlink(moe(1), rig.path("site").join(moe(4)))
        .and_then(|()| symlink("gone", rig.path("site").join(moe(5))))
        .unwrap();
    let before = tree(&rig.path("site"));
    rig.json(&format!("install a {SITE}"));
    assert_eq!([1, 4].map(|width| rig.keys("site")[&moe(width)].len()), [1, 2]);
    rig.json(&format!("install --undo {SITE}"));
    assert_eq!(tree(&rig.path("site")), before);

    rig.write(&format!("tuned/configs/triton_3_6_0/{}", moe(1)), table(1));
    rig.write(&format!("sglang/srt/layers/moe/fused_moe_triton/configs/triton_3_1_0/{}", moe(2)), table(1));
    let flags = "--engine sglang --engine-path sglang --device-name NVIDIA_H200 --to new/site";
    rig.json(&format!("install {flags}"));
    assert_eq!(rig.keys("new").len(), 2);
    rig.json(&format!("install --undo {flags}"));
    assert!(!rig.path("new").exists());
}

#[test]
fn a_killed_merge_ends_as_if_left_alone() {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(0));
    for (folder, budget) in [("a", 1), ("b", 8)] {
        rig.json(&format!(
            "tune w8a8-block --shape 512x1024,256x512 --batch-size 16 --budget {budget} --save-dir {folder}"
        ));
    }
    let merge_s = seconds(&rig, "merge a b --save-dir whole");
    let whole = (rig.files("whole", "json"), rig.json("report whole")["results"].clone());
    assert!(whole.0 == rig.files("b", "json") && whole.0 != rig.files("a", "json"));

    // The worst moment: the journal has taken the later folder's decisions, and the file has not.
    rig.json("merge a b --save-dir 0");
    rig.files("a", "json").iter().for_each(|(name, text)| rig.write(&format!("0/{name}"), text));
    for round in 0..ROUNDS {
        let merge = format!("merge a b --save-dir {round}");
        kill(&rig, &merge, merge_s, &mut random);
        rig.json(&merge);
        assert_eq!(
            (rig.files(&round.to_string(), "json"), rig.json(&format!("report {round}"))["results"].clone()),
            whole
        );
    }
}

#[test]
fn a_full_disk_leaves_the_earlier_report_whole() {
    let rig = Rig::new();
    rig.json(&format!("tune {CPU} --qlen 1 --budget 1"));
    rig.json("report");
    let before = tree(&rig.path("tuned"));
    with_room_for(&rig, 1, "report").failed(1, "report.html");
    assert_eq!(tree(&rig.path("tuned")), before);
}

#[test]
fn a_journal_keeps_its_records_whatever_ends_its_lines() {
    let (rig, name) = (Rig::new(), format!("tuned/journal/{W8A8_FILE}l"));
    let results = rig.json(&format!("tune {W8A8}"))["results"].clone();
    let journal = || fs::read_to_string(rig.path(&name)).unwrap();
    let (clean, other) = (journal(), "tune w8a8-block --shape 512x1024 --batch-size 3 --budget 1");
    for text in [clean.replace('\n', "\r"), format!("\u{feff}{}", clean.replace('\n', "\r\n"))] {
        rig.write(&name, &text);
        assert_eq!(rig.json(&format!("tune {W8A8}"))["results"], results);
        rig.json(other);
        assert!(journal().starts_with(&text) && journal() != text);
    }
    rig.write(&name, clean.replace('\n', " "));
    rig.run(other).failed(1, "line 1");
    assert_eq!(journal(), clean.replace('\n', " "));
}
