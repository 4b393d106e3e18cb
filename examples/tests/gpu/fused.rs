//! The kernels that quantise their own output give the bits of the quantiser after a kernel that does not.

use anyhow::Result;
use fastrand::Rng;
use half::bf16;
use tiletune::Engine;
use tiletune::native::w8a8::{Gated, Operands, Prepared, W8a8};
use tiletune::native::{Dtype, Norm, NormOperands};
use tiletune_examples::{Gpu, from_fp8, normal_bf16, random_fp8, relative_error};

use crate::numbers::one_tile;

#[test]
#[ignore = "needs a GPU"]
fn the_norm_adds_normalises_and_quantises() -> Result<()> {
    let (gpu, mut random) = (Gpu::open()?, Rng::with_seed(1));
    for (rows, k, adds) in [(1, 4096_usize, true), (37, 1360, false), (5, 16, true), (3, 16384, true)] {
        let [x, residual] = [2.0, 1.0].map(|deviation| normal_bf16(&mut random, rows * k, deviation));
        let (weight, blocks) = (normal_bf16(&mut random, k, 1.0), k.div_ceil(128));
        let (input, total, weights) = (gpu.upload(&x)?, gpu.upload(&residual)?, gpu.upload(&weight)?);
        let (q, scales) = (
            [(); 2].map(|()| gpu.poisoned::<u8>(rows * k).unwrap()),
            [(); 2].map(|()| gpu.poisoned::<f32>(rows * blocks).unwrap()),
        );
        let operands = NormOperands {
            rows: rows as u32,
            x: input.address,
            residual: adds.then_some([total.address; 2]),
            weight: weights.address,
            epsilon: 0.5,
            normed: input.address,
            quantised: [q[0].address, scales[0].address],
        };
        let product = Prepared::new(
            &gpu.runtime,
            W8a8::new(Engine::Native, 64, k as u32),
            &one_tile(&gpu, &format!("w8a8-block,N=64,K={k},block=128x128,out=bfloat16"), (64, 64, false))?,
        )?;
        let (norm, quantiser) =
            (Norm::new(&gpu.runtime, Dtype::Bf16, k as u32)?, product.quantiser(&gpu.runtime, Dtype::Bf16)?);
        // SAFETY: the context is current, and the buffers have these sizes.
        unsafe {
            norm.launch(gpu.stream(), operands)?;
            quantiser.launch(
                gpu.stream(),
                rows as u32,
                input.address,
                q[1].address,
                scales[1].address,
                [1, rows as u32],
            )?;
        }
        let sums: Vec<f32> =
            x.iter().zip(&residual).map(|(x, r)| x.to_f32() + if adds { r.to_f32() } else { 0.0 }).collect();
        let normed = sums.chunks(k).flat_map(|row| {
            let size = (row.iter().map(|sum| sum * sum).sum::<f32>() / k as f32 + 0.5).sqrt();
            row.iter().zip(&weight).map(move |(sum, weight)| sum / size * weight.to_f32())
        });
        assert!(relative_error(gpu.download(&input)?.iter().map(|got| got.to_f32()).zip(normed)) < 0.003);
        assert_eq!(
            gpu.download(&total)?,
            if adds { sums.iter().map(|&sum| bf16::from_f32(sum)).collect() } else { residual }
        );
        assert!(gpu.download(&q[0])? == gpu.download(&q[1])? && gpu.download(&scales[0])? == gpu.download(&scales[1])?);
    }
    Ok(())
}

#[test]
#[ignore = "needs an H100"]
fn a_gated_product_gives_the_same_bits_whether_or_not_its_tile_quantises() -> Result<()> {
    let (gpu, mut random) = (Gpu::open()?, Rng::with_seed(2));
    let (m, n, k, blocks) = (203, 384, 272, 3);
    let (x, weights) = (random_fp8(&mut random, m * k), random_fp8(&mut random, 2 * n * k));
    let [x_scales, scales] = [m, 6].map(|rows| Vec::from_iter((0..rows * blocks).map(|_| 0.1 + 0.3 * random.f32())));
    let (a, a_scales, b, b_scales) =
        (gpu.upload(&x)?, gpu.upload(&x_scales)?, gpu.upload(&weights)?, gpu.upload(&scales)?);
    let dot = |token: usize, row: usize| -> f32 {
        let scale = |i: usize| x_scales[i / 128 * m + token] * scales[row / 128 * blocks + i / 128];
        (0..k).map(|i| from_fp8(x[token * k + i]) * from_fp8(weights[row * k + i]) * scale(i)).sum()
    };
    let activated = |at: usize| {
        let (gate, up) = (dot(at / n, at % n), dot(at / n, n + at % n));
        gate / (1.0 + (-gate).exp()) * up
    };

    let name = format!("w8a8-block,N={},K={k},block=128x128,out=bfloat16,gate=silu", 2 * n);
    for (block_m, swap) in [(128, false), (64, false), (96, true), (8, true)] {
        let mut outputs = Vec::new();
        for block_n in [128, 256] {
            let shape = W8a8::new(Engine::Native, 2 * n as u32, k as u32);
            let gated = Gated::new(&gpu.runtime, shape, &one_tile(&gpu, &name, (block_m, block_n, swap))?)?;
            assert_eq!(gated.needs_scratch(m as u32), block_n == 128);
            let (c, c_scales, scratch) =
                (gpu.poisoned::<u8>(m * n)?, gpu.poisoned::<f32>(m * 3)?, gpu.poisoned::<u16>(m * n)?);
            let operands =
                Operands::new(m as u32, [a.address, a_scales.address], [b.address, b_scales.address], c.address);
            // SAFETY: the context is current, and the buffers have these sizes.
            unsafe { gated.launch(gpu.stream(), operands, c_scales.address, scratch.address) }?;
            outputs.push((gpu.download(&c)?, gpu.download(&c_scales)?));
        }
        assert!(outputs[0] == outputs[1], "{block_m} tokens to a tile");
        let got = |at: usize| from_fp8(outputs[0].0[at]) * outputs[0].1[at % n / 128 * m + at / n];
        assert!(relative_error((0..m * n).map(|at| (got(at), activated(at)))) < 0.03);
    }
    Ok(())
}
