//! Whatever is in a folder gets a warning that names it, and the command goes on.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::rig::{CPU, Ran, Rig};
use crate::serving::{SMALL, write_models};

fn pipe(rig: &Rig, name: &str) {
    mknodat(CWD, rig.path(name), FileType::Fifo, Mode::RWXU, 0).unwrap();
}

/// The name of the one config file.
fn tuned(rig: &Rig) -> String {
    rig.json(&format!("tune {CPU} --qlen 1 --budget 1"))["results"][0]["file"].as_str().unwrap().into()
}

#[test]
fn what_is_no_file_is_named_and_passed_over() {
    let rig = Rig::new();
    let file = tuned(&rig);
    let [piped, dangling] = ["E=5", "E=6"].map(|experts| file.replace("E=4", experts));
    pipe(&rig, &format!("tuned/{piped}"));
    symlink("gone", rig.path("tuned").join(&dangling)).unwrap();
    symlink(".", rig.path("tuned/loop")).unwrap();
    fs::create_dir(rig.path("tuned").join(OsStr::from_bytes(b"caf\xe9"))).unwrap();
    let locked = rig.path("tuned/lost+found");
    fs::create_dir(&locked).and_then(|()| fs::set_permissions(&locked, fs::Permissions::from_mode(0o0))).unwrap();
    let mut odd = vec![&piped[..], &dangling, "loop", "caf\u{fffd}"];
    // Root reads every folder.
    odd.extend(locked.read_dir().is_err().then_some("lost+found"));

    for line in ["check tuned --engine native", "install --to site", "report", "merge tuned --save-dir merged"] {
        let Ran { out, err, .. } = rig.run(&format!("{line} --json")).succeeded();
        assert!(out.contains(&file), "{line}: {out}");
        assert!(odd.iter().all(|name| (out.clone() + &err).contains(&format!("tuned/{name}"))), "{line}: {out}{err}");
    }
    tiletune::Catalog::new().with_folder(rig.path("tuned")).unwrap();
    fs::set_permissions(&locked, fs::Permissions::from_mode(0o700)).unwrap();
}

#[test]
fn a_pipe_in_a_files_place_is_refused_and_not_waited_on() {
    let rig = Rig::new();
    let file = tuned(&rig);
    fs::create_dir_all(rig.path("journals/journal")).and_then(|()| fs::create_dir(rig.path("site"))).unwrap();
    for name in [format!("site/{file}"), format!("journals/journal/{file}l"), "tuned/report.html".into()] {
        pipe(&rig, &name);
    }
    let tune = |folder: &str| format!("tune {CPU} --qlen 1 --save-dir {folder}");
    for line in [&tune("site"), &tune("journals"), "install --to site", "merge tuned --save-dir site", "report"] {
        rig.run(line).failed(1, "not a regular file");
    }
    rig.run("report site").refused(1, "was passed over");
}

#[test]
fn a_path_that_is_not_utf8_can_be_printed_as_json() {
    let (rig, folder) = (Rig::new(), OsStr::from_bytes(b"caf\xe9"));
    rig.json("tune fused-moe --model Mixtral-8x7B --batch-size 4 --budget 1");
    for line in ["install --to", "check --engine vllm --model Mixtral-8x7B", "install --undo --to"] {
        let ran = Ran::of(rig.command(&format!("--json {line}")).arg(folder)).succeeded();
        assert!(ran.json().to_string().contains("caf\u{fffd}"));
    }
}

#[test]
fn a_server_starts_whatever_its_folders_hold() {
    let (rig, server) = (Rig::new(), format!("-- vllm serve ./moe {SMALL}"));
    write_models(&rig);
    let tuned = rig.json(&format!("tune --budget 8 {server}"));
    let run = format!("run --json --dry-run {server}");
    let advice = Ran::of(rig.command(&run).env("XDG_CACHE_HOME", OsStr::from_bytes(b"caf\xe9"))).succeeded().json();
    assert!(advice["files"][0].as_str().unwrap().contains("caf\u{fffd}"), "{advice}");

    let file = format!("tuned/{}", tuned["results"][0]["file"].as_str().unwrap());
    fs::remove_file(rig.path(&file)).unwrap();
    pipe(&rig, &file);
    assert_eq!(rig.run(&run).succeeded().json()["files"], serde_json::json!([]));
}
