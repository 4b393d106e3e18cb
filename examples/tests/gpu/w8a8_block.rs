use half::bf16;
use tiletune::native::w8a8::{Operands, Prepared, W8a8};
use tiletune::native::{Dtype, Error};
use tiletune::{Catalog, Engine};
use tiletune_examples::{Gpu, from_fp8, normal_bf16, random_fp8, relative_error};

#[test]
#[ignore = "needs a GPU"]
fn quantising_rounds_to_the_nearest_and_the_product_gives_the_same_bits_in_either_scale_layout() -> anyhow::Result<()> {
    let (gpu, mut random) = (Gpu::open()?, fastrand::Rng::with_seed(1));
    let (n, k, blocks) = (200, 2000, 16);
    let product = Prepared::new(&gpu.runtime, W8a8::new(Engine::Native, n as u32, k as u32), &Catalog::new())?;
    let quantiser = product.quantiser(&gpu.runtime, Dtype::Bf16)?;
    let weights = random_fp8(&mut random, n * k);
    let weight_scales: Vec<f32> = (0..2 * blocks).map(|_| 0.5 + random.f32()).collect();
    let (b, b_scales) = (gpu.upload(&weights)?, gpu.upload(&weight_scales)?);

    // None is a key of the table, so each takes a tile that was chosen for another size.
    for m in [3, 19, 77, 300] {
        let x = normal_bf16(&mut random, m * k, 3.0);
        let (input, mut outputs) = (gpu.upload(&x)?, Vec::new());
        for strides in [[1, m], [blocks, 1]] {
            let (a, a_scales, c) =
                (gpu.poisoned::<u8>(m * k)?, gpu.poisoned::<f32>(m * blocks)?, gpu.poisoned::<bf16>(m * n + 8)?);
            let mut operands =
                Operands::new(m as u32, [a.address, a_scales.address], [b.address, b_scales.address], c.address);
            operands.a_scale_strides = strides.map(|stride| stride as u32);
            // SAFETY: the context is current, and the buffers have these sizes.
            unsafe {
                quantiser.launch(
                    gpu.stream(),
                    m as u32,
                    input.address,
                    a.address,
                    a_scales.address,
                    operands.a_scale_strides,
                )?;
                product.launch(gpu.stream(), operands)?;
            }
            let (bytes, scales, got) = (gpu.download(&a)?, gpu.download(&a_scales)?, gpu.download(&c)?);
            let scale = |at: usize| scales[at / k * strides[0] + at % k / 128 * strides[1]];
            let rounded: Vec<f32> = (0..m * k).map(|at| from_fp8(bytes[at]) * scale(at)).collect();
            for (at, x) in x.iter().map(|x| x.to_f32()).enumerate() {
                assert!(
                    (rounded[at] - x).abs() <= 1.001 * f32::max(x.abs() / 16.0, scale(at) / 1024.0),
                    "{x} became {}",
                    rounded[at]
                );
            }
            let weight =
                |row: usize, i: usize| from_fp8(weights[row * k + i]) * weight_scales[row / 128 * blocks + i / 128];
            let wanted = (0..m * n).map(|at| (0..k).map(|i| rounded[at / n * k + i] * weight(at % n, i)).sum());
            assert!(relative_error(got.iter().map(|got| got.to_f32()).zip(wanted)) < 0.004, "{m} rows");
            assert!(got[m * n..].iter().all(|beyond| beyond.is_nan()));
            outputs.push(got[..m * n].to_vec());
        }
        assert_eq!(outputs[0], outputs[1]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn what_cannot_run_is_refused_and_the_context_lives_on() -> anyhow::Result<()> {
    let gpu = Gpu::open()?;
    let ragged = Prepared::new(&gpu.runtime, W8a8::new(Engine::Native, 64, 100), &Catalog::new());
    assert!(matches!(ragged, Err(Error::Unsupported(_))));

    let product = Prepared::new(&gpu.runtime, W8a8::new(Engine::Native, 64, 128), &Catalog::new())?;
    let memory = gpu.upload(&[7_u8; 16384])?;
    let at = memory.address;
    // SAFETY: neither call gets as far as a launch.
    unsafe {
        assert!(matches!(
            product.launch(gpu.stream(), Operands::new(1, [at + 1, at], [at, at], at)),
            Err(Error::Argument(_))
        ));
        product.launch(gpu.stream(), Operands::new(0, [0, 0], [0, 0], 0))?;
    }
    drop(product);
    assert_eq!(gpu.download(&memory)?, [7; 16384]);
    Ok(())
}
