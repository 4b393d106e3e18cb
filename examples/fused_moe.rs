//! An engine's use of the native expert layer: from a router's logits to the weighted sum, captured in one graph.
//!
//! `cargo run --release --features cuda --example fused_moe`
#![allow(unsafe_code, reason = "launches kernels")]

use half::bf16;
use tiletune::native::Dtype;
use tiletune::native::fused_moe::{Experts, Layer, Operands, Prepared, Routing};
use tiletune_examples::{Gpu, normal, normal_bf16, relative_error};

const TOKENS: usize = 100;
const EXPERTS: usize = 16;
const TOP_K: usize = 4;
const HIDDEN: usize = 1024;
const WIDTH: usize = 384;

fn main() -> anyhow::Result<()> {
    let (gpu, mut random) = (Gpu::open()?, fastrand::Rng::with_seed(0));
    let shape = Layer::new(EXPERTS as u32, TOP_K as u32, HIDDEN as u32, WIDTH as u32);
    let layer = Prepared::new(&gpu.runtime, shape, &tiletune::embedded())?;

    let (x, logits) = (normal_bf16(&mut random, TOKENS * HIDDEN, 1.0), normal(&mut random, TOKENS * EXPERTS, 1.0));
    let [w1, w2] = [2, 1].map(|halves| normal_bf16(&mut random, EXPERTS * halves * WIDTH * HIDDEN, 0.03));
    let (input, scores, gate_up, down) = (gpu.upload(&x)?, gpu.upload(&logits)?, gpu.upload(&w1)?, gpu.upload(&w2)?);
    let output = gpu.poisoned::<bf16>(TOKENS * HIDDEN)?;
    let workspace = gpu.poisoned::<u8>(layer.workspace_bytes(TOKENS as u32) as usize)?;

    let (routing, experts) = (Routing::Logits(scores.address, Dtype::F32), Experts::new(gate_up.address, down.address));
    let operands = Operands::new(TOKENS as u32, input.address, routing, experts, output.address, workspace.address);
    // SAFETY: the context is current, and the buffers have these sizes and outlive the graph's run.
    let graph = gpu.capture(|stream| Ok(unsafe { layer.launch(stream, operands) }?))?;
    graph.launch()?;
    let got = gpu.download(&output)?;

    // The first token, the plain way.
    let mut chosen: Vec<usize> = (0..EXPERTS).collect();
    chosen.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    chosen.truncate(TOP_K);
    let total: f32 = chosen.iter().map(|&expert| logits[expert].exp()).sum();
    let dot = |a: &[f32], b: &[bf16]| a.iter().zip(b).map(|(a, b)| a * b.to_f32()).sum::<f32>();
    let (token, mut wanted): (Vec<f32>, _) = (x[..HIDDEN].iter().map(|x| x.to_f32()).collect(), vec![0.0; HIDDEN]);
    for &expert in &chosen {
        let row = |n: usize| dot(&token, &w1[(expert * 2 * WIDTH + n) * HIDDEN..]);
        let activated: Vec<f32> = (0..WIDTH).map(|n| row(n) / (1.0 + (-row(n)).exp()) * row(WIDTH + n)).collect();
        for (n, sum) in wanted.iter_mut().enumerate() {
            *sum += logits[expert].exp() / total * dot(&activated, &w2[(expert * HIDDEN + n) * WIDTH..]);
        }
    }
    let error = relative_error(got.into_iter().map(bf16::to_f32).zip(wanted));
    println!("{TOKENS} tokens on {}; the first took experts {chosen:?}: error {error:.4}", gpu.runtime.gpu().name);
    anyhow::ensure!(error < 0.01, "rounding to bfloat16 three times should cost about 0.003");
    Ok(())
}
