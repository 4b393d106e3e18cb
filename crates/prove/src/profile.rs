//! Where a server's GPU time goes, from the trace that its own profiler writes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use flate2::read::MultiGzDecoder;
use serde::Deserialize;
use serde_json::json;
use tiletune_tunecfg::Engine;

use crate::loads::{self, Burst, Served};
use crate::process::POLL;

/// An engine may answer before its trace is written.
const WRITE_LIMIT: Duration = Duration::from_secs(20);

/// Each kind of kernel, and parts of the names that tell it. The first that fits is taken.
const KINDS: [(&str, &[&str]); 8] = [
    ("LoRA in Triton", &["lora"]),
    ("experts in Triton", &["fused_moe_kernel"]),
    ("block-FP8 products in Triton", &["_w8a8_", "block_fp8_split"]),
    ("traffic between GPUs", &["nccl", "allreduce", "all_reduce", "cross_device", "deep_ep"]),
    (
        "attention",
        &[
            "attn",
            "attention",
            "flash::",
            "flash_fwd",
            "fmha",
            "_fwd_kernel",
            "_fwd_grouped",
            "kvcache",
            "and_cache",
            "mla",
        ],
    ),
    ("other matrix products", &["gemm", "gemv", "nvjet", "marlin", "matmul", "splitk", "cutlass::"]),
    ("routing", &["moe", "topk", "expert"]),
    (
        "norms, activations and quantisers",
        &["norm", "quant", "silu", "act_and_mul", "gelu", "rope", "rotary", "triton_", "scale_1x128"],
    ),
];

/// The whole names of tiletune's own kernels, and their kinds.
const NATIVE: [(&str, &[&str]); 5] = [
    ("tiletune's products", &["w8a8", "mot"]),
    ("tiletune's experts", &["experts"]),
    ("tiletune's LoRA", &["lora_shrink", "lora_expand"]),
    ("routing", &["route", "sum"]),
    ("norms, activations and quantisers", &["quantise"]),
];

/// The flags that a server needs before it will profile. They change nothing until then.
pub fn flags(engine: Engine, folder: &Path) -> Vec<String> {
    let config = json!({
        "profiler": "torch",
        "torch_profiler_dir": folder.to_string_lossy(),
        "torch_profiler_with_stack": false,
        "torch_profiler_dump_cuda_time_total": false,
        "ignore_frontend": true,
    });
    if engine == Engine::Sglang { Vec::new() } else { vec!["--profiler-config".into(), config.to_string()] }
}

/// Short forms of a middling decode load and of prefill.
pub fn bursts(all: &[Burst]) -> Vec<Burst> {
    let decode = all.iter().filter(|burst| burst.new_tokens > 1).min_by_key(|burst| burst.requests.abs_diff(16));
    let short = |burst: &Burst| Burst { new_tokens: burst.new_tokens.min(32), ..burst.clone() };
    decode.into_iter().chain(all.iter().find(|burst| burst.new_tokens == 1)).map(short).collect()
}

/// The milliseconds of each kind of kernel over one burst, on the busiest rank.
pub fn take(served: &Served, burst: &Burst, folder: &Path) -> Result<BTreeMap<String, f64>, String> {
    let traces = || {
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|path| path.to_string_lossy().contains("trace.json"))
    };
    traces().for_each(|old| drop(fs::remove_file(old)));
    let options = json!({"output_dir": folder.to_string_lossy(), "activities": ["GPU"], "with_stack": false});
    served.client.post("/start_profile", &options)?;
    loads::send(served, burst, 1 << 18)?;
    served.client.post("/stop_profile", &json!({}))?;
    let start = Instant::now();
    loop {
        let ranks = traces().filter_map(|path| read(&path)).filter(|kinds| !kinds.is_empty());
        match ranks.max_by(|a, b| a.values().sum::<f64>().total_cmp(&b.values().sum())) {
            Some(kinds) => return Ok(kinds),
            None if start.elapsed() > WRITE_LIMIT => return Err("its profiler wrote no trace with kernels".into()),
            None => thread::sleep(4 * POLL),
        }
    }
}

#[derive(Deserialize)]
struct Trace {
    #[serde(rename = "traceEvents")]
    events: Vec<Event>,
}

/// Times are in microseconds.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    cat: String,
    name: String,
    ts: f64,
    dur: f64,
}

fn read(path: &Path) -> Option<BTreeMap<String, f64>> {
    let file = File::open(path).ok()?;
    let packed = path.extension().is_some_and(|extension| extension == "gz");
    let text: Box<dyn Read> = if packed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    serde_json::from_reader(BufReader::new(text)).ok().map(by_kind)
}

/// Time in which kernels overlap goes to the one that started first.
fn by_kind(Trace { mut events }: Trace) -> BTreeMap<String, f64> {
    events.retain(|event| event.cat == "kernel");
    events.sort_by(|a, b| a.ts.total_cmp(&b.ts));
    let (mut kinds, mut busy_until) = (BTreeMap::new(), f64::MIN);
    for Event { name, ts, dur, .. } in events {
        let name = name.to_lowercase();
        // A kernel of torch.compile is named after its neighbours too.
        let fused = name.starts_with("triton_").then(|| KINDS.last()).flatten();
        let native = NATIVE.iter().find(|(_, names)| names.contains(&name.as_str()));
        let kind =
            native.or(fused).or_else(|| KINDS.iter().find(|(_, parts)| parts.iter().any(|part| name.contains(part))));
        *kinds.entry(kind.map_or("other", |kind| kind.0).to_owned()).or_default() +=
            1e-3 * (ts + dur - ts.max(busy_until)).max(0.0);
        busy_until = busy_until.max(ts + dur);
    }
    kinds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_kernels_are_counted_once_and_the_host_not_at_all() {
        let event = |cat, name, ts, dur| json!({"cat": cat, "name": name, "ts": ts, "dur": dur, "args": {}});
        let events = [
            event("kernel", "void cutlass::device_kernel<flash::FlashAttnFwdSm90>", 1500, 1500),
            event("kernel", "fused_moe_kernel", 0, 2000),
            event("cpu_op", "aten::mm", 0, 9000),
            event("kernel", "triton_red_fused_add_moe_forward_0", 5000, 500),
            json!({"ph": "M"}),
        ];
        let kinds = by_kind(serde_json::from_value(json!({"traceEvents": events})).unwrap());
        assert_eq!(
            json!(kinds),
            json!({"attention": 1.0, "experts in Triton": 2.0, "norms, activations and quantisers": 0.5})
        );
    }
}
