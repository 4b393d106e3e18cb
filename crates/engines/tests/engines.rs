//! Commands as people write them, and what follows from them.

use std::fs;
use std::path::Path;

use serde_json::json;
use tiletune_engines::{Layer, Release, Server, Setting, Sighting, sighting};
use tiletune_tunecfg::{Dtype, Engine, FileName};

fn parse(line: &str) -> Server {
    Server::parse(&[line.into()]).unwrap_or_else(|error| panic!("{line}: {error}"))
}

fn refusal(line: &str) -> String {
    Server::parse(&[line.into()]).and_then(|server| server.layout()).unwrap_err().to_string()
}

#[test]
fn every_spelling_of_a_command_gives_the_same_server() {
    let vllm = [
        "vllm serve org/m -tp 4 -dp 2 -ep -q fp8",
        "vllm serve org/m --tensor-parallel-size=4 --data_parallel_size 2 --enable_expert_parallel --quantization=fp8",
        "vllm serve --port 8000 --enforce-eager org/m --tensor-parallel 4 -dp=2 -ep -q fp8 --seed -1",
        "exec env A=1 B='x y' numactl -N 0 /opt/bin/vllm serve --model org/m -tp 1 -tp 4 -dp 2 -ep -q fp8",
        "python3 -u -m vllm.entrypoints.openai.api_server --model org/m -tp 4 -dp 2 -ep -q fp8 --served-model-name a b",
        "uv run vllm serve org/m \\\n  -tp 4 \\\n  -dp 2 -ep -q fp8 -O3 --limit-mm-per-prompt.image 0",
    ];
    let sglang = [
        "python -m sglang.launch_server --model-path org/m --tp 8 --dp 2 --enable-dp-attention --ep 4",
        "sglang serve org/m --tp-size=8 --attn-dp-size 2 --expert-parallel-size 4 --mem-fraction-static 0.8",
        "sglang serve --model org/m --tensor-parallel-size 8 --data-parallel-size 2 --enable-dp-attention --ep-size 4",
    ];
    for (lines, engine, sizes) in [(&vllm[..], Engine::Vllm, [4, 2, 1]), (&sglang, Engine::Sglang, [8, 2, 4])] {
        for line in lines {
            let (server, is_vllm) = (parse(line), engine == Engine::Vllm);
            let layout = server.layout().unwrap();
            assert_eq!((server.engine(), server.model()), (engine, "org/m"), "{line}");
            assert_eq!([layout.tp_size, layout.dp_size, layout.ep_size], sizes, "{line}");
            assert_eq!((layout.expert_parallel, layout.dp_attention), (is_vllm, !is_vllm), "{line}");
            assert_eq!(server.flag("quantization").as_deref(), is_vllm.then_some("fp8"), "{line}");
        }
    }
    let wrapped = parse(vllm[3]);
    assert_eq!((wrapped.variable("B").unwrap().as_str(), wrapped.words(&[])[0].as_str()), ("x y", "numactl"));
    assert_eq!(parse(vllm[4]).python().unwrap(), Path::new("python3"));
    assert_eq!(parse("vllm serve m --omni").engine(), Engine::VllmOmni);
}

#[test]
fn a_yaml_file_is_read_as_it_is_saved_and_yields_to_the_command_line() {
    let clean = "# ours\nmodel: org/m\ntensor-parallel-size: 4\nenable_expert_parallel: yes\nhost: 0.0.0.0\n\
                 speculative-config:\n  num_speculative_tokens: 3\ncudagraph-capture-sizes: [1, 8]\ndata-parallel-size: 8\n";
    let folder = tempfile::tempdir().unwrap();
    let read = |text: &str| {
        fs::write(folder.path().join("a.yaml"), text).unwrap();
        format!("vllm serve -dp 1 --config {}", folder.path().join("a.yaml").display())
    };
    for text in
        [clean.into(), clean.replace('\n', "\r\n"), format!("\u{feff}---\n{clean}"), clean.replace(": 4", ": '4'")]
    {
        let server = parse(&read(&text));
        let layout = server.layout().unwrap();
        assert_eq!((server.model(), layout.tp_size, layout.dp_size, layout.expert_parallel), ("org/m", 4, 1, true));
        assert_eq!(batches(&server, 80)[0], [4, 8]);
    }
    assert!(refusal(&read("model: [")).contains("cannot read the server's --config"));
    assert!(refusal(&read(&"# padding\n".repeat(120_000))).contains("over the limit"));
}

#[test]
fn what_cannot_be_read_is_named() {
    for (line, words) in [
        ("./start.sh", "the server's own command"),
        ("docker run image vllm serve m", "docker would start the server elsewhere"),
        ("vllm serve --port 1", "names no model"),
        ("vllm serve m -tp", "-tp has no value"),
        ("vllm serve m -tp '$TP'", "\"$TP\", which is no size"),
        ("vllm serve m -tp 0", "no size"),
        ("vllm serve m --hf-overrides {a", "is not JSON"),
        ("vllm serve m --config /no/such.yaml", "/no/such.yaml"),
    ] {
        assert!(refusal(line).contains(words), "{line}: {}", refusal(line));
    }
}

fn batches(server: &Server, gib: u64) -> [Vec<u32>; 2] {
    let batches = server.batches(&Release::new(server.engine(), None), "NVIDIA", gib << 30, false).unwrap();
    [batches.decode, batches.prefill]
}

#[test]
fn batch_sizes_run_from_the_graphs_to_the_largest_chunk() {
    for (line, gib, decode, last) in [
        ("vllm serve m --max-num-seqs 20", 80, &[1, 2, 4, 8, 16, 20][..], &[4096, 8192]),
        ("vllm serve m -cc '{\"cudagraph_capture_sizes\": [64, 1]}'", 24, &[1, 64], &[1536, 2048]),
        ("vllm serve m -cc.cudagraph_capture_sizes+ 1,64 --max-num-batched-tokens 10k", 80, &[1, 64], &[8192, 10000]),
        ("vllm serve m -sc.num_speculative_tokens=2 --max-num-seqs 4", 180, &[3, 6, 12], &[8192, 16384]),
        ("sglang serve m --cuda-graph-bs 1 16 --chunked-prefill-size -1", 80, &[1, 16], &[8192, 16384]),
        (
            "sglang serve m --speculative-algorithm EAGLE --speculative-num-draft-tokens 5 --cuda-graph-max-bs 4",
            48,
            &[5, 10, 20],
            &[3072, 4096],
        ),
    ] {
        let [own, prefill] = batches(&parse(line), gib);
        assert!(
            own == decode && prefill.ends_with(last) && prefill[0] > own[own.len() - 1],
            "{line}: {own:?} {prefill:?}"
        );
    }
}

#[test]
fn adapters_give_their_names_rank_and_modules() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("adapter_config.json"), json!({"r": 64, "target_modules": ["o_proj"]}).to_string())
        .unwrap();
    let at = folder.path().display();
    let lora =
        parse(&format!("sglang serve m --lora-paths a={at} '{{\"lora_name\": \"b\", \"lora_path\": \"{at}\"}}'"));
    let lora = lora.lora().unwrap().unwrap();
    assert_eq!(
        (&lora.names[..], lora.rank, lora.chunk_sizes()),
        (&["a", "b"].map(String::from)[..], Some(64), vec![16])
    );
    assert!(lora.adapts(&["o_proj"]) && !lora.adapts(&["down_proj"]));

    let pool =
        parse("sglang serve m --enable-lora --max-lora-rank 8 --lora-target-modules all --max-lora-chunk-size 64");
    let pool = pool.lora().unwrap().unwrap();
    assert!(pool.rank == Some(8) && pool.adapts(&["down_proj"]) && pool.chunk_sizes() == [16, 32, 64]);
    assert_eq!(parse("sglang serve m --lora-paths org/adapter").lora().unwrap().unwrap().rank, None);
}

#[test]
fn the_table_follows_the_release_the_gpu_and_the_command() {
    let experts = |dtype, block_shape| FileName::FusedMoe {
        experts: 8,
        width: 128,
        dtype,
        block_shape,
        per_channel: false,
        down: false,
    };
    let (plain, fp8, int4) =
        (experts(Dtype::W16a16, None), experts(Dtype::Fp8W8a8, Some([128; 2])), experts(Dtype::Int4W4a16, None));
    let [linear, odd] = [128, 96].map(|n| FileName::W8a8 { n, k: 128, block_shape: [128; 2] });
    for (line, version, capability, file, kernel, flag) in [
        ("vllm serve m", "0.26.0", (9, 0), &linear, "FlashInferFp8DeepGEMMDynamicBlockScaledKernel", true),
        ("vllm serve m", "0.26.0", (9, 0), &odd, "CutlassFp8BlockScaledMMKernel", true),
        ("VLLM_USE_DEEP_GEMM=0 vllm serve m", "0.26.0", (9, 0), &linear, "CutlassFp8BlockScaledMMKernel", true),
        ("vllm serve m", "0.28.0", (8, 9), &linear, "TritonFp8BlockScaledMMKernel", true),
        ("vllm serve m", "0.29.0rc1", (8, 9), &linear, "MarlinFP8ScaledMMLinearKernel", true),
        ("vllm serve m", "0.35.0", (8, 0), &linear, "MarlinFP8ScaledMMLinearKernel", false),
        ("vllm serve m", "0.34.0", (9, 0), &plain, "TRITON", true),
        ("vllm serve m", "0.35.0", (9, 0), &plain, "FlashInfer CuTeDSL", true),
        ("vllm serve m --kernel-config.moe_backend triton", "0.35.0", (9, 0), &plain, "TRITON", true),
        ("vllm serve m -tp 2 -ep", "0.26.0", (9, 0), &fp8, "FLASHINFER_CUTLASS", true),
        ("vllm serve m", "0.26.0", (9, 0), &int4, "MARLIN", false),
        ("vllm serve m", "0.32.0", (9, 0), &int4, "HUMMING", false),
        ("sglang serve m", "0.5.17", (9, 0), &linear, "deep_gemm", true),
        ("sglang serve m", "0.5.17", (9, 0), &odd, "triton", true),
        ("sglang serve m --tp 2 --ep 2", "1.0.1", (9, 0), &fp8, "triton", true),
        ("sglang serve m --moe-a2a-backend deepep", "1.0.1", (9, 0), &fp8, "deep_gemm", false),
    ] {
        let server = parse(line);
        let release = Release::new(server.engine(), Some(version.into()));
        let setting = Setting { release: &release, compute_capability: capability, server: Some(&server) };
        let layer = Layer { file, fp16: false, expert_parallel: line.contains("-ep"), grouped: file == &int4 };
        let found = setting.default_kernel(layer).unwrap();
        assert_eq!((found.name.as_str(), setting.selector(layer).is_some()), (kernel, flag), "{line} {version}");
        assert_eq!((found.reads_file, release.doubt()), (kernel.to_lowercase().starts_with("triton"), None));
    }
    assert!(Release::new(Engine::Sglang, Some("1.1.0.post1".into())).doubt().unwrap().contains("newer"));
}

#[test]
fn a_log_tells_a_loaded_file_from_a_missed_one() {
    let log =
        "file not found at /a/x.json. Fallback to triton version 3.1 and use MoE kernel config from /b/x.json. So\n";
    assert!(matches!(sighting(log, Path::new("/b/x.json")), Some(Sighting::Loaded(_))));
    assert!(matches!(sighting(log, Path::new("/a/x.json")), Some(Sighting::Missed(_))));
    assert_eq!(sighting(log, Path::new("/a/y.json")), None);
}
