//! An engine's use of the native block-FP8 product: it owns the context, the stream and the buffers through cudarc,
//! prepares once, captures quantising and the product in a graph, and replays that.
//!
//! `cargo run --release --features cuda --example w8a8_block`
#![allow(unsafe_code, reason = "launches kernels")]

use half::bf16;
use tiletune::Engine;
use tiletune::native::{Dtype, w8a8};
use tiletune_examples::{Gpu, from_fp8, normal_bf16, random_fp8, relative_error};

const M: usize = 48;
const N: usize = 4096;
const K: usize = 512;

fn main() -> anyhow::Result<()> {
    let (gpu, mut random) = (Gpu::open()?, fastrand::Rng::with_seed(0));
    let shape = w8a8::W8a8::new(Engine::Native, N as u32, K as u32);
    let product = w8a8::Prepared::new(&gpu.runtime, shape, &tiletune::embedded())?;
    let quantiser = product.quantiser(&gpu.runtime, Dtype::Bf16)?;

    let (x, weights) = (normal_bf16(&mut random, M * K, 1.0), random_fp8(&mut random, N * K));
    let weight_scales: Vec<f32> = (0..N / 128 * K / 128).map(|_| 0.05 + 0.05 * random.f32()).collect();
    let (input, b, b_scales) = (gpu.upload(&x)?, gpu.upload(&weights)?, gpu.upload(&weight_scales)?);
    let (a, a_scales, c) =
        (gpu.poisoned::<u8>(M * K)?, gpu.poisoned::<f32>(M * K / 128)?, gpu.poisoned::<bf16>(M * N)?);

    let operands =
        w8a8::Operands::new(M as u32, [a.address, a_scales.address], [b.address, b_scales.address], c.address);
    // SAFETY: the context is current, and the buffers have these sizes and outlive the graph.
    let graph = gpu.capture(|stream| unsafe {
        quantiser.launch(stream, M as u32, input.address, a.address, a_scales.address, operands.a_scale_strides)?;
        Ok(product.launch(stream, operands)?)
    })?;
    graph.launch()?;

    let weight = |n: usize, k: usize| from_fp8(weights[n * K + k]) * weight_scales[n / 128 * (K / 128) + k / 128];
    let wanted = (0..M * N).map(|at| (0..K).map(|k| x[at / N * K + k].to_f32() * weight(at % N, k)).sum());
    let error = relative_error(gpu.download(&c)?.into_iter().map(bf16::to_f32).zip(wanted));
    println!("{M} x {N} x {K} on {}: {error:.4} from the unquantised activations' product", gpu.runtime.gpu().name);
    anyhow::ensure!(error < 0.04, "FP8 activations alone should cost about 0.025");
    Ok(())
}
