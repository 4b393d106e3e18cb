//! `report`: its figures, and its page in a browser.

use std::fs;

use serde_json::json;

use crate::mock::{Fault, Scenario, Victims};
use crate::rig::{CPU, DENSE, Ran, Rig, W8A8, W8A8_FILE, column, items, variable, workspace};

const MODEL: &str = "--model DeepSeek-V3 -tp 8 --batch-size 4,64 --budget 4";
const HOSTILE: &str = "<img src=x onerror=alert(1)>|*&amp;<script>";

fn page(rig: &Rig) -> String {
    fs::read_to_string(rig.path("tuned/report.html")).unwrap()
}

#[test]
fn a_save_folder_gives_what_its_run_reported() {
    let rig = Rig::new();
    rig.write("vllm-0.35.0.dist-info/METADATA", "");
    let (run, saved) = (rig.json(&format!("tune {MODEL}")), rig.json("report"));
    assert!(items(&run["results"]).iter().all(|result| items(&saved["results"]).contains(result)));
    assert_eq!(
        column(&saved["totals"], "families"),
        json!([["fused-moe"], ["w8a8-block"], ["fused-moe", "w8a8-block"]])
    );

    let dense = items(&run["tasks"]).iter().filter(|task| task["family"] == "w8a8-block");
    let layer_us = |task: &serde_json::Value| {
        let result =
            items(&run["results"]).iter().find(|each| each["file"] == task["file"] && each["batch_size"] == 64);
        task["count"].as_f64().unwrap() * result.unwrap()["time_us"].as_f64().unwrap()
    };
    let [experts, linear, all] =
        [0, 1, 2].map(|index| saved["totals"][index]["times"]["64"]["tuned_us"].as_f64().unwrap());
    assert!((dense.map(layer_us).sum::<f64>() / linear - 1.0).abs() < 1e-9 && experts + linear == all);

    let shown = ["DeepSeek-V3 at TP 8", "NVIDIA H100 80GB HBM3", "3.6.0", "0.35.0", "untried config"];
    assert!(shown.iter().all(|words| page(&rig).contains(words)), "{}", page(&rig));
}

#[test]
fn rejected_candidates_are_counted_by_reason() {
    let rig = Rig::with(Scenario { run_faults: vec![(Victims::OneIn(3), Fault::Wrong)], ..Scenario::default() });
    let (run, saved) = (rig.json(&format!("tune {W8A8}")), rig.json("report"));
    for field in ["configs", "rejections", "ruled_out"] {
        assert_eq!(saved["tasks"][0][field], run["tasks"][0][field], "{field}");
    }
    assert!(page(&rig).contains("wrong: the output differs from the reference"));
}

#[test]
fn a_model_has_totals_only_when_all_its_layers_are_there() {
    let rig = Rig::new();
    let totals = |flags: &str| {
        rig.json(&format!("tune w8a8-block {MODEL} {flags}"));
        column(&rig.json("report")["totals"], "model")
    };
    assert_eq!(totals("--shard 0/2"), json!([]));
    assert_eq!(totals("--shard 1/2"), json!(["DeepSeek-V3 at TP 8"]));
    // These are the same shapes, all settled already.
    assert_eq!(totals("--ep-size 2"), json!(["DeepSeek-V3 at TP 8", "DeepSeek-V3 at TP 8, EP 2"]));
}

#[test]
fn it_says_when_the_shipped_file_was_as_good() {
    let rig = Rig::new();
    rig.json(&format!("tune {W8A8} --save-dir first"));
    let best = fs::read(rig.path("first").join(W8A8_FILE)).unwrap();
    rig.write(&format!("{DENSE}/{W8A8_FILE}"), best);
    rig.json("tune w8a8-block --shape 512x1024 --batch-size 16,512 --budget 3");
    let markdown = rig.run("report").succeeded().out;
    assert!(markdown.starts_with("Tuning gained nothing") && markdown.contains("| 1.00x |"), "{markdown}");
    assert!(
        page(&rig).contains("gained nothing over the shipped file") && page(&rig).contains("<g class=\"shipped\">")
    );
    assert!(rig.run("report first").succeeded().out.starts_with("Tuning gained 3% or more on 1 of 1"));
}

#[test]
fn the_whole_model_is_compared_with_the_engine_as_it_comes() {
    let rig = Rig::new();
    let first = rig.json(&format!("tune w8a8-block {MODEL} --save-dir first"));
    let file = first["tasks"][0]["file"].as_str().unwrap();
    rig.write(&format!("{DENSE}/{file}"), fs::read(rig.path("first").join(file)).unwrap());
    let total = &rig.json(&format!("tune w8a8-block {MODEL}"))["totals"][0]["times"]["4"];
    let us = |value: &serde_json::Value| value.as_f64().unwrap();
    let saved_us = us(&first["tasks"][0]["count"]) * (40.0 - us(&first["results"][0]["time_us"]));
    assert!((us(&total["default_us"]) - us(&total["shipped_us"]) - saved_us).abs() < 1e-6, "{total}");
    assert!(rig.run("report").succeeded().out.contains("the speed with the engine's own files"));
}

#[test]
fn older_folders_are_reported_and_empty_ones_refused() {
    let (rig, sample) = (Rig::new(), workspace().join("crates/cli/tests/cli/samples/save-folder-v1"));
    let report = Ran::of(rig.command("report --json -o page.html").arg(sample)).succeeded().json();
    assert_eq!(column(&report["results"], "batch_size"), json!([1, 16, 16, 512]));
    rig.write(&format!("tuned/{W8A8_FILE}"), "{}");
    rig.run("report").refused(1, "no measured results");
    rig.json(&format!("tune {CPU} --qlen 1 --budget 2"));
    assert!(rig.run("report").succeeded().err.contains("has no journal"));
    rig.run("report -o missing/page.html").refused(1, "cannot write missing/page.html");
}

/// A save folder whose model and device are named by an enemy. Gives the Markdown.
fn hostile(rig: &Rig) -> String {
    let sizes = json!({"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2});
    rig.write(&format!("{HOSTILE}/config.json"), sizes.to_string());
    rig.stage(Scenario { gpus: vec![HOSTILE.into()], ..Scenario::default() });
    Ran::of(
        rig.command("tune w8a8-block --device-name GPU --batch-size 1,16,64 --budget 3 --model").arg(rig.path(HOSTILE)),
    )
    .succeeded();
    rig.run("report").succeeded().out
}

#[test]
fn a_users_text_stays_text() {
    let rig = Rig::new();
    let markdown = hostile(&rig);
    assert!(
        markdown.contains(r"&lt;img src=x onerror=alert(1)>\|\*&amp;amp;&lt;script>") && !markdown.contains('<'),
        "{markdown}"
    );
    assert!(page(&rig).contains("&lt;img src=x") && !page(&rig).contains("<img") && !page(&rig).contains("<script"));
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_shows_the_charts_and_runs_nothing() {
    let rig = Rig::new();
    hostile(&rig);
    let browse = |action: &str| {
        let mut browser = rig.program(variable("TILETUNE_TEST_CHROMIUM").to_str().unwrap());
        browser.env("PATH", variable("PATH")).args([
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--user-data-dir=profile",
        ]);
        browser.args([
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-quic",
        ]);
        browser.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        browser.args(["--enable-logging=stderr", "--window-size=1200,2000", action]);
        Ran::of(browser.arg(format!("file://{}", rig.path("tuned/report.html").display()))).succeeded()
    };
    let Ran { out: dom, err: log, .. } = browse("--dump-dom");
    // A bad SVG attribute, and anything that the page's policy blocks, is a line on the console.
    assert!(!log.contains(":CONSOLE"), "{log}");
    assert!(!dom.contains("<img") && !dom.contains("<script") && dom.contains("<dd>&lt;img src=x"), "{dom}");
    let shapes = dom.matches("<section id=").count();
    assert!(
        shapes > 1
            && dom.matches("<svg").count() == 2 * (shapes + 1)
            && dom.matches("<g class=\"floor\">").count() == shapes
    );

    browse("--screenshot=page.png");
    assert!(fs::metadata(rig.path("page.png")).unwrap().len() > 50_000, "the page is blank");
}

#[test]
fn no_title_is_repeated() {
    let rig = Rig::new();
    for flags in ["", "--ep-size 2", "--block-k 64"] {
        rig.json(&format!("tune w8a8-block --model DeepSeek-V3 -tp 8 --batch-size 4 --budget 1 --shard 0/4 {flags}"));
    }
    let (rows, page) = (items(&rig.json("report")["tasks"]).len(), page(&rig));
    let titles: Vec<_> = page.split("<h3>").skip(1).map(|rest| rest.split_once("</h3>").unwrap().0).collect();
    assert_eq!(3 * titles.len(), 2 * rows, "{titles:?}");
    assert!((0..titles.len()).all(|at| !titles[..at].contains(&titles[at])), "{titles:?}");
    assert!(titles.iter().any(|title| title.contains("(block_shape [128,64]")), "{titles:?}");
}

#[test]
fn it_says_when_the_machine_was_too_noisy_to_tell() {
    let (rig, name) = (Rig::new(), format!("tuned/journal/{W8A8_FILE}l"));
    rig.json("tune w8a8-block --shape 512x1024 --batch-size 16 --budget 1");
    assert!(!rig.run("report").succeeded().out.contains("noisy"));
    let journal = fs::read_to_string(rig.path(&name)).unwrap();
    let mut note: serde_json::Value = serde_json::from_str(journal.lines().last().unwrap()).unwrap();
    let measurement = &mut note["note"]["note"]["measurements"][0];
    measurement["spread_us"] = json!(0.2 * measurement["time_us"].as_f64().unwrap());
    rig.write(&name, format!("{journal}{note}\n"));
    let markdown = rig.run("report").succeeded().out;
    assert!(markdown.starts_with("The machine was too noisy") && page(&rig).contains("by up to 20%"), "{markdown}");
}
