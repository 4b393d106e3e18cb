//! `doctor`, on machines that each lack one thing.

use serde_json::{Value, json};

use crate::engines::{OMNI, SGLANG, VLLM, package};
use crate::mock::Scenario;
use crate::rig::{Ran, Rig, column, items, variable};

/// The remedies for a family, apart from NVRTC's, which a test machine may or may not have.
fn remedies(diagnosis: &Value, family: &str, engine: &str) -> Value {
    let own = items(&diagnosis["families"]).iter().find(|each| each["family"] == family && each["engine"] == engine);
    let lacks = items(&own.unwrap()["lacks"]).iter().filter(|part| part["name"] != "nvrtc");
    column(&lacks.cloned().collect(), "remedy")
}

#[test]
fn each_family_says_what_would_mend_it() {
    let rig = Rig::new();
    let sound = rig.json("doctor");
    let part = |name| items(&sound["parts"]).iter().find(|part| part["name"] == name).unwrap()["detail"].to_string();
    assert!(part("gpu").contains("1 x NVIDIA H100 80GB HBM3, SM 9.0") && part("processor").contains("portable"));
    assert!(part("python").contains("3.12.0") && part("triton").contains("3.6.0"));
    assert_eq!(remedies(&sound, "fused-moe", "vllm"), json!([]));
    assert_eq!(remedies(&sound, "fused-moe", "sglang"), json!(["python3 -m pip install sglang"]));

    rig.stage(Scenario { triton: None, ..Scenario::default() });
    assert_eq!(remedies(&rig.json("doctor"), "w8a8-block", "vllm"), json!(["python3 -m pip install triton"]));
    assert_eq!(remedies(&rig.json("doctor --python none"), "mot", "native"), json!([]));
    assert!(remedies(&rig.json("doctor --python none"), "mot", "vllm-omni").to_string().contains("--python"));

    rig.stage(Scenario {
        loader_error: Some("libcuda.so.1: cannot open shared object file".into()),
        ..Scenario::default()
    });
    let bare = rig.json("doctor");
    assert!(remedies(&bare, "mot", "native").to_string().contains("install NVIDIA's driver"));
    assert_eq!(remedies(&bare, "cpu-moe", "native"), json!([]));
    assert!(rig.run("doctor").succeeded().out.contains("no: it needs gpu"));
}

#[test]
#[ignore = "needs the engines' wheels and Python"]
fn an_engines_kernels_are_sought_in_its_source() {
    let rig = Rig::new();
    let doctor = |folder| {
        let mut doctor = rig.command("doctor --json --engine-path");
        Ran::of(doctor.arg(folder).arg("--python").arg(variable("TILETUNE_TEST_PYTHON"))).succeeded().json()
    };
    for (release, engine, families) in [(VLLM, "vllm", 3), (SGLANG, "sglang", 3), (OMNI, "vllm-omni", 1)] {
        let diagnosis = doctor(package(release));
        let ready =
            items(&diagnosis["families"]).iter().filter(|each| each["engine"] == engine && each["lacks"] == json!([]));
        assert_eq!(ready.count(), families, "{diagnosis}");
        assert!(diagnosis["parts"].to_string().contains(release.split_once('-').unwrap().1));
    }
    assert!(remedies(&doctor(rig.path("vllm")), "fused-moe", "vllm").to_string().contains("--upgrade vllm"));
}
