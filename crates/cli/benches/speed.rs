//! How long tuning takes on a GPU, and how good its choices are.
//!
//! Each job is a whole `tiletune tune` process with an empty cache and an empty save folder, at default effort. Where a
//! landscape of the job was recorded, `tiletune bench` then times the choices beside its winners, the default and the
//! shipped entries, all interleaved.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::Parser;
use serde_json::Value;

struct Job {
    name: &'static str,
    release: &'static str,
    arguments: &'static str,
    target_s: u32,
    landscape: Option<&'static str>,
}

const JOBS: [Job; 5] = [
    Job {
        name: "w8a8",
        release: "vllm-0.35.0",
        arguments: "w8a8-block --engine vllm --shape 4608x7168",
        target_s: 20,
        landscape: Some("w8a8-block_N4608_K7168.csv"),
    },
    Job {
        name: "mixtral",
        release: "vllm-0.35.0",
        arguments: "fused-moe --engine vllm --model Mixtral-8x7B --tp-size 2",
        target_s: 40,
        landscape: Some("fused-moe_E8_N7168_hidden4096_topk2.csv"),
    },
    Job {
        name: "deepseek",
        release: "vllm-0.35.0",
        arguments: "--engine vllm --model DeepSeek-V3 --tp-size 8",
        target_s: 120,
        landscape: None,
    },
    Job {
        name: "bagel",
        release: "vllm_omni-0.30.0",
        arguments: "mot --engine vllm-omni --model BAGEL-7B-MoT",
        target_s: 30,
        landscape: None,
    },
    Job {
        name: "lora",
        release: "sglang-1.0.1",
        arguments: "lora-csgmv --engine sglang --model Qwen3-0.6B --rank 64",
        target_s: 90,
        landscape: None,
    },
];

#[derive(Parser)]
struct Options {
    /// Which jobs: w8a8, mixtral, deepseek, bagel, lora [default: all]
    jobs: Vec<String>,
    /// A folder of the engines' unpacked wheels, each under its name and version
    #[arg(long, env = "TILETUNE_TEST_ENGINES")]
    engines: PathBuf,
    /// The interpreter that has Triton
    #[arg(long, env = "TILETUNE_TEST_PYTHON", default_value = "python3")]
    python: PathBuf,
    /// The recorded landscapes
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/landscapes"))]
    landscapes: PathBuf,
    /// Keep each job's save folder and JSON reports in this new folder
    #[arg(long)]
    keep: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// A finished process.
struct Run {
    report: Value,
    seconds: f64,
    /// The resident memory of it and all its descendants, twice a second.
    resident_gib: Vec<f64>,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let scratch = tempfile::tempdir()?;
    let kept = options.keep.as_deref().unwrap_or(scratch.path());
    let mut quality = Vec::new();
    println!(
        "| Job | Target | Time | Binaries | Gain over default | Gain over shipped | Peak memory, by third |\n|---|---|---|---|---|---|---|"
    );
    for job in JOBS.iter().filter(|job| options.jobs.is_empty() || options.jobs.iter().any(|name| name == job.name)) {
        let (save_dir, cache_dir) = (kept.join(job.name), scratch.path().join("caches").join(job.name));
        ensure!(!save_dir.exists(), "{} exists, and a run would resume from it", save_dir.display());
        let tiletune = |verb: &str, against: Option<PathBuf>| {
            let beside = std::env::current_exe()?.with_file_name("tiletune");
            let mut command =
                Command::new(if beside.is_file() { beside } else { env!("CARGO_BIN_EXE_tiletune").into() });
            command.args([verb, "--json"]).args(job.arguments.split(' '));
            command.arg("--engine-path").arg(options.engines.join(job.release)).arg("--python").arg(&options.python);
            command.arg("--save-dir").arg(&save_dir).arg("--cache-dir").arg(&cache_dir);
            command.args(against.iter().flat_map(|file| ["--against".as_ref(), file.as_os_str()]));
            watch(command, &kept.join(format!("{}-{verb}.json", job.name)))
        };

        let Run { report, seconds, resident_gib } = tiletune("tune", None)?;
        let thirds = resident_gib.chunks(resident_gib.len().div_ceil(3).max(1));
        let peaks: Vec<_> = thirds.map(|third| format!("{:.1}", third.iter().copied().fold(0.0, f64::max))).collect();
        println!(
            "| `{}` | {} s | {seconds:.1} s | {} | {} | {} | {} GiB |",
            job.arguments,
            job.target_s,
            report["timeline"]["compiled"],
            gain(&report, "default_us"),
            gain(&report, "previous_us"),
            peaks.join(", "),
        );
        if let Some(landscape) = job.landscape {
            quality.push((job, tiletune("bench", Some(options.landscapes.join(landscape)))?.report));
        }
    }

    println!(
        "\n| Job | Speed over the landscape's winners | At worst | Sizes slower than default or shipped beyond the spread |\n|---|---|---|---|"
    );
    for (job, report) in quality {
        let worst = ratios(&report, "against_us").fold(f64::INFINITY, f64::min);
        let behind = results(&report).iter().filter(|result| {
            let least =
                result["time_us"].as_f64().zip(result["spread_us"].as_f64()).map(|(time, spread)| time - spread);
            ["default_us", "previous_us"]
                .iter()
                .any(|rival| result[rival].is_number() && result[rival].as_f64() < least)
        });
        let behind: Vec<_> = behind.map(|result| result["batch_size"].to_string()).collect();
        let behind = if behind.is_empty() { "none".into() } else { behind.join(", ") };
        println!("| `{}` | {} | {worst:.3}x | {behind} |", job.arguments, gain(&report, "against_us"));
    }
    Ok(())
}

fn results(report: &Value) -> &[Value] {
    report["results"].as_array().map_or(&[], Vec::as_slice)
}

fn ratios<'a>(report: &'a Value, rival: &'a str) -> impl Iterator<Item = f64> + 'a {
    results(report).iter().filter_map(move |result| Some(result[rival].as_f64()? / result["time_us"].as_f64()?))
}

/// The geometric mean of a rival's time over ours.
fn gain(report: &Value, rival: &str) -> String {
    match ratios(report, rival).count() {
        0 => "none".into(),
        count => format!("{:.3}x", (ratios(report, rival).map(f64::ln).sum::<f64>() / count as f64).exp()),
    }
}

fn watch(mut command: Command, output: &Path) -> anyhow::Result<Run> {
    fs::create_dir_all(output.parent().context("a report has a folder")?)?;
    let start = Instant::now();
    let mut child = command.stdout(fs::File::create(output)?).spawn()?;
    let mut resident_gib = Vec::new();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if start.elapsed().as_secs_f64() > 0.5 * resident_gib.len() as f64 {
            resident_gib.push(resident_kib(child.id()) as f64 / f64::from(1 << 20));
        }
        std::thread::sleep(Duration::from_millis(20));
    };
    let seconds = start.elapsed().as_secs_f64();
    ensure!(status.success(), "{command:?} failed");
    Ok(Run { report: serde_json::from_slice(&fs::read(output)?)?, seconds, resident_gib })
}

/// Of a process and its descendants. Shared libraries count once for each, so this errs high.
fn resident_kib(root: u32) -> u64 {
    let process = |entry: fs::DirEntry| {
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        let field =
            |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
        Some((field("Pid:")?, (field("PPid:")?, field("VmRSS:")?)))
    };
    let all: HashMap<u64, (u64, u64)> =
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(process).collect();
    let descends =
        |pid| std::iter::successors(Some(pid), |pid| Some(all.get(pid)?.0)).take(16).any(|pid| pid == u64::from(root));
    all.iter().filter(|(pid, _)| descends(**pid)).map(|(_, (_, kib))| kib).sum()
}
