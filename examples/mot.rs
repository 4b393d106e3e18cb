//! An engine's use of the native Mixture-of-Transformers product, on text and VAE rows that are mixed at random.
//!
//! `cargo run --release --features cuda --example mot`
#![allow(unsafe_code, reason = "launches kernels")]

use half::bf16;
use tiletune::native::mot::{Mot, Operands, Prepared, Side};
use tiletune_examples::{Gpu, normal_bf16, relative_error};

const M: usize = 1026;
const N: usize = 3584;
const K: usize = 3584;

fn main() -> anyhow::Result<()> {
    let (gpu, mut random) = (Gpu::open()?, fastrand::Rng::with_seed(0));
    let product = Prepared::new(&gpu.runtime, Mot::new(N as u32, K as u32), &tiletune::embedded())?;

    let x = normal_bf16(&mut random, M * K, 1.0);
    let weights = [(); 2].map(|()| normal_bf16(&mut random, N * K, 0.02));
    let is_vae: Vec<bool> = (0..M).map(|_| random.u32(..10) > 0).collect();
    let [text_rows, vae_rows] =
        [false, true].map(|vae| (0..M as i64).filter(|&row| is_vae[row as usize] == vae).collect::<Vec<_>>());

    let (a, c) = (gpu.upload(&x)?, gpu.poisoned::<bf16>(M * N)?);
    let (text, vae) =
        ((gpu.upload(&weights[0])?, gpu.upload(&text_rows)?), (gpu.upload(&weights[1])?, gpu.upload(&vae_rows)?));
    let text = Side::new(text.0.address, text.1.address, text_rows.len() as u32);
    let vae = Side::new(vae.0.address, vae.1.address, vae_rows.len() as u32);
    // SAFETY: the context is current, the buffers have these sizes, and the two lists name each row once.
    unsafe { product.launch(gpu.stream(), Operands::new(a.address, c.address, text, vae)) }?;

    let got = gpu.download(&c)?;
    let wanted = |row: usize, column: usize| {
        let own = &weights[usize::from(is_vae[row])][column * K..][..K];
        x[row * K..][..K].iter().zip(own).map(|(x, weight)| x.to_f32() * weight.to_f32()).sum()
    };
    let error = relative_error((0..M * N).step_by(997).map(|at| (got[at].to_f32(), wanted(at / N, at % N))));
    println!("{} text and {} VAE rows on {}: error {error:.4}", text.count, vae.count, gpu.runtime.gpu().name);
    anyhow::ensure!(error < 0.01, "rounding to bfloat16 should cost about 0.002");
    Ok(())
}
