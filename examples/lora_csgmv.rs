//! An engine's use of the native LoRA kernels on Llama-3.1-8B's QKV projection: one graph of shrink and expand, over a
//! decode step whose requests use different adapters.
//!
//! `cargo run --release --features cuda --example lora_csgmv`
#![allow(unsafe_code, reason = "launches kernels")]

use half::bf16;
use tiletune::native::lora_csgmv::{Lora, LoraKernel, Operands, Prepared, Segments};
use tiletune_examples::{Gpu, normal_bf16, relative_error};

const TOKENS: usize = 48;
const INPUT: usize = 4096;
const SLICES: [u32; 3] = [4096, 1024, 1024];
const OUTPUT: usize = 6144;
const RANK: usize = 16;
const NARROW: usize = SLICES.len() * RANK;
/// The pool. Slot 0 is the base model's.
const RANKS: [u32; 4] = [0, 16, 8, 16];
const SCALINGS: [f32; 4] = [0.0, 2.0, 1.0, 0.5];

fn main() -> anyhow::Result<()> {
    let (gpu, mut random, tables) = (Gpu::open()?, fastrand::Rng::with_seed(0), tiletune::embedded());
    let layer = |kernel| Lora::new(kernel, INPUT as u32, SLICES.into(), RANK as u32);
    let prepare = |kernel| Prepared::new(&gpu.runtime, layer(kernel), RANKS.len() as u32, &tables);
    let (shrink, expand) = (prepare(LoraKernel::Shrink)?, prepare(LoraKernel::Expand)?);

    // Tokens are grouped by adapter. A segment may have any length, so one for each slot will do.
    let slot_of: Vec<usize> = (0..TOKENS).map(|_| random.usize(..RANKS.len())).collect();
    let mut order: Vec<u32> = (0..TOKENS as u32).collect();
    order.sort_by_key(|&row| slot_of[row as usize]);
    let bounds = [0, 1, 2, 3, 4].map(|slot| slot_of.iter().filter(|&&own| own < slot).count() as u32);
    let lists = [gpu.upload(&bounds)?, gpu.upload(&[0, 1, 2, 3])?, gpu.upload(&RANKS)?, gpu.upload(&order)?];
    let segments =
        Segments::new(TOKENS as u32, 4, [lists[0].address, lists[1].address], lists[2].address, lists[3].address);

    let (x, base) = (normal_bf16(&mut random, TOKENS * INPUT, 1.0), normal_bf16(&mut random, TOKENS * OUTPUT, 1.0));
    let a = normal_bf16(&mut random, RANKS.len() * NARROW * INPUT, 0.02);
    let b = normal_bf16(&mut random, RANKS.len() * OUTPUT * RANK, 0.2);
    let [input, down, up, output] = [gpu.upload(&x)?, gpu.upload(&a)?, gpu.upload(&b)?, gpu.upload(&base)?];
    let (narrow, scalings) = (gpu.poisoned::<bf16>(TOKENS * NARROW)?, gpu.upload(&SCALINGS)?);
    // SAFETY: the context is current, the buffers have these sizes, and the segments name each row once.
    let graph = gpu.capture(|stream| unsafe {
        shrink.launch(stream, Operands::shrink(input.address, down.address, narrow.address, segments))?;
        Ok(expand
            .launch(stream, Operands::expand(narrow.address, up.address, output.address, scalings.address, segments))?)
    })?;
    graph.launch()?;

    let got = gpu.download(&output)?;
    let wanted = |row: usize, column: usize| {
        let (slot, slice) = (slot_of[row], usize::from(column >= 4096) + usize::from(column >= 5120));
        let rank = RANKS[slot] as usize;
        let shrunk = |k: usize| -> f32 {
            let own = &a[(slot * NARROW + slice * rank + k) * INPUT..][..INPUT];
            x[row * INPUT..][..INPUT].iter().zip(own).map(|(x, weight)| x.to_f32() * weight.to_f32()).sum()
        };
        let change: f32 = (0..rank).map(|k| shrunk(k) * b[(slot * OUTPUT + column) * RANK + k].to_f32()).sum();
        base[row * OUTPUT + column].to_f32() + SCALINGS[slot] * change
    };
    let error = relative_error(
        (0..TOKENS * OUTPUT).step_by(997).map(|at| (got[at].to_f32(), wanted(at / OUTPUT, at % OUTPUT))),
    );
    println!("{TOKENS} tokens on adapters of ranks {RANKS:?} on {}: error {error:.4}", gpu.runtime.gpu().name);
    anyhow::ensure!(error < 0.01, "rounding to bfloat16 should cost about 0.002");
    Ok(())
}
