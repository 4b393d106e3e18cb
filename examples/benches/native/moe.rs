//! The expert layers of three models: the two products on each side, and the whole native layer.
#![allow(unsafe_code, reason = "launches kernels")]

use std::time::Instant;

use anyhow::Result;
use serde_json::json;
use tiletune::native::Dtype;
use tiletune::{Catalog, Engine, Timing};
use tiletune_examples::{Gpu, normal, normal_bf16, random_fp8};
use tiletune_fused_moe::{Experts, FusedMoe, Layer, Native, Operands, Prepared, Routing, Scaling, Weights};
use tiletune_tunecfg::STANDARD_BATCH_SIZES;

use crate::race::{Cell, Track, lead, print};

const VLLM: Option<&str> = Some("vllm-0.35.0");
/// The spread of the experts' log popularity, as in the tuner's routings.
const SKEW: f32 = 0.3;
/// The whole layer is timed from the host, over graphs so long that starting one hardly counts.
const GRAPH_US: f64 = 4000.0;

pub fn moe(track: &mut Track) -> Result<()> {
    let mut deepseek = Layer::new(256, 8, 7168, 256);
    deepseek.weights = Weights::Fp8(Scaling::Block([128, 128]));
    let models = [
        ("Mixtral-8x7B at TP 2", Layer::new(8, 2, 4096, 7168)),
        ("Qwen3-30B-A3B at TP 2", Layer::new(128, 8, 2048, 384)),
        ("DeepSeek-V3 at TP 8", deepseek),
    ];
    for (title, layer) in models {
        let cells = products(track, &layer)?;
        print(&format!("MoE, {title}"), ["vLLM", "grouped_mm"], &cells);
        let large = cells.iter().filter(|cell| cell.batch_size >= 2048);
        println!("\nFrom 2048 tokens up: {} times vLLM", lead(large, |cell| Some(cell.engine_us)));
        println!("\n| Tokens | Two products us | Whole layer us |\n|---|---|---|");
        for (cell, whole_us) in cells.iter().zip(whole_layer(&layer, &track.catalog()?, &cells)?) {
            println!("| {} | {:.1} | {whole_us:.1} |", cell.batch_size, cell.native_us);
        }
    }
    Ok(())
}

fn products(track: &mut Track, layer: &Layer) -> Result<Vec<Cell>> {
    let up = Native::new(layer.clone(), track.gpu(), None, 0)?;
    let down = track.side(up.down_file(), Engine::Native, None)?;
    let native = track.side(up.beside(Some(down.table)), Engine::Native, None)?;
    let main = FusedMoe::new(Engine::Vllm, layer.clone(), 0);
    let down = main.down_file(track.gpu()).map(|down| track.side(down, Engine::Vllm, VLLM)).transpose()?;
    let engine = track.side(main.beside(down.map(|down| down.table)), Engine::Vllm, VLLM)?;
    let Layer { experts, top_k, hidden, width, .. } = *layer;
    let call = |m| json!({"call": "grouped_mm", "m": m, "experts": experts, "top_k": top_k, "hidden": hidden, "width": width, "skew": SKEW});
    track.race(&native, &engine, &STANDARD_BATCH_SIZES, |m| (layer.weights == Weights::Plain).then(|| call(m)))
}

/// From logits to the weighted sum. Each launch in a graph has other logits, and so reads other experts.
fn whole_layer(layer: &Layer, tables: &Catalog, cells: &[Cell]) -> Result<Vec<f64>> {
    let (gpu, mut random) = (Gpu::open()?, fastrand::Rng::with_seed(0));
    let prepared = Prepared::new(&gpu.runtime, layer.clone(), tables)?;
    let most_tokens = cells.iter().map(|cell| cell.batch_size).max().unwrap_or(1);
    let [count, hidden, width] = [layer.experts, layer.hidden, layer.width].map(|size| size as usize);

    // Large tensors repeat a short random run, whose length is prime.
    const RUN: usize = 65521;
    let (plain, deviation) = (layer.weights == Weights::Plain, (hidden as f32).sqrt().recip());
    let short = normal_bf16(&mut random, RUN, deviation).into_iter().flat_map(|value| value.to_le_bytes());
    let run: Vec<u8> = if plain { short.collect() } else { random_fp8(&mut random, RUN) };
    let [gate_up, down] = [2, 1].map(|halves| gpu.upload(&run.repeat((halves * count * width * hidden).div_ceil(RUN))));
    let (gate_up, down, scales) =
        (gate_up?, down?, gpu.upload(&vec![deviation; 2 * count * width * hidden / (128 * 128)])?);
    let mut experts = Experts::new(gate_up.address, down.address);
    experts.scales = (!plain).then_some([scales.address; 2]);
    let elements = most_tokens as usize * hidden;
    let input = gpu.upload(&normal_bf16(&mut random, RUN, 1.0).repeat(elements.div_ceil(RUN)))?;
    let (output, flag) = (gpu.poisoned::<u16>(elements)?, gpu.upload(&[0_u8])?);
    let workspace = gpu.poisoned::<u8>(prepared.workspace_bytes(most_tokens) as usize)?;

    let time = |cell: &Cell| {
        let (tokens, turns) = (cell.batch_size, (GRAPH_US / cell.native_us).ceil() as usize);
        // With Gumbel noise, top-k draws experts by their popularity.
        let draw = |_| {
            let popularity = normal(&mut random, count, SKEW);
            let logit = |at| popularity[at % count] - (-(1.0 - random.f32()).ln()).ln().max(-20.0);
            gpu.upload(&(0..tokens as usize * count).map(logit).collect::<Vec<_>>())
        };
        let logits = (0..if tokens <= 128 { 16 } else { 2 }).map(draw).collect::<Result<Vec<_>>>()?;
        let graph = gpu.capture(|stream| {
            for logits in logits.iter().cycle().take(turns) {
                let routing = Routing::Logits(logits.address, Dtype::F32);
                let operands =
                    Operands::new(tokens, input.address, routing, experts, output.address, workspace.address);
                // SAFETY: the context is current, and the buffers are large enough and outlive the graph.
                unsafe { prepared.launch(stream, operands) }?;
            }
            Ok(())
        })?;
        let sample = |_| {
            let start = Instant::now();
            graph.launch()?;
            gpu.download(&flag)?;
            Ok(1e6 * start.elapsed().as_secs_f64() / turns as f64)
        };
        Ok(Timing::from_samples(&(0..6).map(sample).collect::<Result<Vec<_>>>()?[1..], 0.0).median_us)
    };
    cells.iter().map(time).collect()
}
