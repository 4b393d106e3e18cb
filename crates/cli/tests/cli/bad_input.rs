//! Bad input gets one line that says what to do, and leaves nothing behind.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use crate::mock::Scenario;
use crate::rig::{CPU, Ran, Rig, W8A8, measured, walk};

fn all_refused(code: i32, cases: &[(&str, &str)]) {
    let rig = Rig::new();
    for (arguments, words) in cases {
        eprintln!("{arguments}");
        rig.run(&arguments.replace("CPU", CPU)).refused(code, words);
        assert!(!rig.path("tuned").exists());
    }
    assert!(measured(&rig.take_deeds()).is_empty());
}

#[test]
fn wrong_usage_exits_with_2() {
    let rig = Rig::new();
    assert_eq!(rig.run("").code, Some(2));
    rig.run("tunes").failed(2, "tunes");
    rig.run("tune --bach-size 4").failed(2, "--bach-size");
    rig.run("tune --exhaustive --budget 4").failed(2, "--budget");
    all_refused(
        2,
        &[
            ("tune fused_mo", "did you mean fused-moe"),
            ("tune --dtype fp8_w88", "did you mean fp8_w8a8"),
            ("tune --engine vlm", "vllm"),
            ("tune mot --engine sglang", "use --engine vllm-omni"),
            ("tune lora-csgmv --engine sglang --model Qwen3-0.6B", "needs --rank"),
            ("tune --shard 4/4", "counts from 0"),
            ("tune --shard 0/0", "counts from 0"),
            ("tune --shape 4608", "such as 4608x7168"),
            ("tune --time-limit nan", "seconds above 0"),
            ("tune --set hidden_size", "FIELD=VALUE"),
            ("replay x.csv --budget 0", "at least one config"),
        ],
    );
}

#[test]
fn zero_negative_and_overflowing_sizes() {
    let long = format!("tune w8a8-block --batch-size {}", vec!["1"; 1025].join(","));
    all_refused(
        2,
        &[
            ("tune --batch-size 0", "--batch-size has 0"),
            ("tune --batch-size -4", "invalid value '-4' for '--batch-size"),
            ("tune --batch-size 1048577", "from 1 to 1048576"),
            ("tune --batch-size 4294967296", "--batch-size"),
            (&long, "over 1024 sizes"),
            ("tune --tp-size 0", "--tp-size"),
            ("tune -tp -2", "invalid value '-2' for '--tp-size"),
            ("tune --ep-size 0", "--ep-size"),
            ("tune w8a8-block --shape 0x128", "--shape has 0"),
            ("tune w8a8-block --shape 128x4294967295", "--shape has 4294967295"),
            ("tune w8a8-block --block-k 0", "--block-k has 0"),
            ("tune --hidden-size 0", "--hidden-size"),
            ("tune --budget 0", "--budget has 0"),
            ("tune --jobs 0", "--jobs has 0"),
            ("tune lora-csgmv --engine sglang --hidden-size 4294967295 --rank 8", "no layer's width"),
            ("tune lora-csgmv --engine sglang --hidden-size 256 --rank 8 --chunk-sizes 24", "powers of two"),
            ("tune mot --engine vllm-omni --batch-size 1048576 --vae-chunk-size 1048576", "counts images"),
            ("tune fused-moe --model Qwen3-30B-A3B --top-k 32 --batch-size 1048576", "too many rows"),
            ("tune fused-moe --model Mixtral-8x7B --hidden-size 16777216 --batch-size 1", "2^30 weights"),
            ("tune w8a8-block --shape 16777216x128 --block-n 1 --batch-size 1048576", "too many for one launch"),
            ("tune cpu-moe --threads 0", "threads"),
            ("bench CPU --warm_up_iter 4000000000", "--warm_up_iter has 4000000000"),
            ("plan cpu-moe --test_iter 1048577", "--test_iter has 1048577"),
            ("tune cpu-moe --layer_num 1048577", "--layer_num has 1048577"),
            ("bench CPU --m_block 0", "m_block"),
        ],
    );
}

#[test]
fn sizes_that_do_not_divide_or_fit() {
    all_refused(
        2,
        &[
            ("tune fused-moe --tp-size 4 --ep-size 3", "--ep-size"),
            ("tune w8a8-block --deepseek-shapes -tp 7", "does not divide by --tp-size 7"),
            ("tune lora-csgmv --engine sglang --hidden-size 256 --rank 8 -tp 4294967295", "--tp-size"),
        ],
    );
    all_refused(
        1,
        &[
            ("tune w8a8-block --model DeepSeek-V3 -tp 7", "divide"),
            ("tune w8a8-block --shape 1000000x1000000", "GiB of GPU memory"),
            ("tune fused-moe --model DeepSeek-V3 --dtype bf16 --batch-size 500000", "raise --tp-size"),
            ("tune cpu-moe --model DeepSeek-V3 --layer_num 100000", "memory"),
        ],
    );
}

/// Whatever the verdict on a size at some limit, it is not a panic.
#[test]
fn sizes_at_the_limits_never_panic() {
    const SIZES: [u32; 8] = [1, 3, 100, 4096, 65536, 1 << 20, 1 << 24, u32::MAX];
    const JOBS: [&str; 7] = [
        "w8a8-block --shape ?x? --block-n 4096 --batch-size ?",
        "w8a8-block --engine sglang --shape 1x1 --block-n ? --block-k ? --batch-size 1",
        "mot --engine vllm-omni --shape ?x? --vae-chunk-size ? --batch-size 1",
        "lora-csgmv --engine sglang --hidden-size ? --rank 4096 --total-tokens ? --chunk-sizes 16",
        "fused-moe --engine vllm --num-experts ? --top-k 1 --hidden-size ? --intermediate-size ? --batch-size 1",
        "fused-moe --engine sglang --model Mixtral-8x7B --dtype int4 --group-size ? --hidden-size ? --batch-size ?",
        "cpu-moe --expert_num ? --hidden_size ? --intermediate_size ? --max_len ? --qlen ? --layer_num 4000000000",
    ];
    // With all of the GPU taken, a job that passes every other check ends before any data is made.
    let (rig, mut random) =
        (Rig::with(Scenario { others_gib: 79, ..Scenario::default() }), fastrand::Rng::with_seed(1));
    for job in JOBS.iter().cycle().take(140) {
        let mut size = |part: &str| part.replace('?', &SIZES[random.usize(..SIZES.len())].to_string());
        let arguments: String = job.split_inclusive('?').map(&mut size).collect();
        let ran = rig.run(&format!("bench {arguments} --engine-path vllm --jobs 1"));
        assert!(matches!(ran.code, Some(1 | 2)) && ran.err.contains("error: "), "{arguments}: {ran:?}");
    }
}

#[test]
fn a_missing_or_misspelt_model_or_file() {
    all_refused(
        1,
        &[
            ("tune --model Mixtral-8x7", "Mixtral-8x7B"),
            ("tune --model ./nowhere/config.json", "no such file"),
            ("tune --model vllm", "has no config.json"),
            ("tune --model scenario.json", "--"),
            ("tune w8a8-block --engine vllm --engine-path nowhere", "--engine-path nowhere"),
            ("lookup nowhere.json --batch-size 1", "nowhere.json"),
            ("replay nowhere.csv", "nowhere.csv"),
            ("merge nowhere", "nowhere"),
            ("tune CPU --save-dir scenario.json/below", "scenario.json/below"),
        ],
    );
}

#[test]
fn a_gated_missing_or_unreachable_hub_model() {
    let (rig, hub) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let endpoint = format!("http://{}", hub.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in hub.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let answer = match head[0].split('/').nth(2) {
                Some("gated") => "401 Unauthorized\r\nX-Error-Code: GatedRepo",
                Some("missing") => "404 Not Found\r\nX-Error-Code: RepoNotFound",
                _ => continue,
            };
            write!(stream, "HTTP/1.1 {answer}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").ok();
        }
    });
    for (name, words) in [("gated", "HF_TOKEN"), ("missing", "owner/missing"), ("unreachable", "check the network")] {
        let mut plan = rig.command(&format!("plan cpu-moe --model owner/{name}"));
        Ran::of(plan.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &endpoint)).refused(1, words);
    }
}

#[test]
fn no_python_no_triton_no_worker_and_no_usable_driver() {
    let (rig, tune) = (Rig::new(), format!("tune {W8A8} --engine vllm"));
    rig.run(&format!("{tune} --python no-such-python")).refused(1, "name the engine's Python with --python");
    Ran::of(rig.command(&tune).env("TILETUNE_WORKER", "/no/such/worker")).refused(1, "the `cuda` feature");

    let loader = |error: &str| Scenario { loader_error: Some(error.into()), ..Scenario::default() };
    let old = "the NVIDIA driver is for CUDA 11.4; install one for 12.0 or later";
    for (scenario, words) in [
        (Scenario { triton: None, ..Scenario::default() }, "pip install triton"),
        (Scenario { gpus: Vec::new(), ..Scenario::default() }, "no GPU is visible"),
        (Scenario { driver_error: Some(old.into()), ..Scenario::default() }, old),
        (loader("libcuda.so.1: cannot open shared object file: No such file or directory"), "has no NVIDIA driver"),
        (loader("symbol lookup error: undefined symbol: cuGetProcAddress"), "driver is too old; install"),
    ] {
        rig.stage(scenario);
        rig.run(&tune).refused(1, words);
    }
    assert!(!rig.path("tuned").exists());
}

#[test]
fn no_name_leads_out_of_the_save_folder() {
    let jobs = ["w8a8-block --shape 64x128", "fused-moe --engine sglang", "mot --engine vllm-omni --shape 64x128"];
    let names = ["../../up", "/root", "a/../../..", "..", "a\\..\\b", "line\nbreak"];
    for (job, name) in jobs.iter().flat_map(|job| names.map(|name| (job, name))) {
        let rig = Rig::with(Scenario { gpus: vec![name.into()], ..Scenario::default() });
        let tune = format!("tune {job} --engine-path vllm --batch-size 1 --budget 1 --save-dir a/b/c/tuned");
        for flags in [&[][..], &["--device-name", "H100", "--triton-version", name]] {
            let ran = Ran::of(rig.command(&tune).args(flags));
            assert!(matches!(ran.code, Some(0..=2)), "{job} {name:?}: {ran:?}");
        }
        let stray = |path: &&std::path::PathBuf| {
            path.to_str().unwrap().contains("device_name") && !path.starts_with(rig.path("a/b/c/tuned"))
        };
        assert_eq!(walk(&rig.path("")).iter().find(stray), None);
    }
}
