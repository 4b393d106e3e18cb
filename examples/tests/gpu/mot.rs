use half::bf16;
use tiletune::Catalog;
use tiletune::native::mot::{Mot, Operands, Prepared, Side};
use tiletune_examples::{Gpu, normal_bf16, relative_error};

#[test]
#[ignore = "needs a GPU"]
fn rows_may_be_mixed_in_any_order_and_either_side_may_be_empty() -> anyhow::Result<()> {
    let (gpu, mut random) = (Gpu::open()?, fastrand::Rng::with_seed(2));
    let (m, n, k) = (333, 136, 200);
    let mut shape = Mot::new(n as u32, k as u32);
    shape.bias = true;
    let product = Prepared::new(&gpu.runtime, shape, &Catalog::new())?;
    let x = normal_bf16(&mut random, m * k, 1.0);
    let [weights, biases] = [n * k, n].map(|count| [(); 2].map(|()| normal_bf16(&mut random, count, 0.1)));
    let a = gpu.upload(&x)?;

    for text_count in [0, 1, 150, m] {
        let mut rows: Vec<i64> = (0..m as i64).collect();
        random.shuffle(&mut rows);
        let (lists, c) = (rows.split_at(text_count), gpu.poisoned::<bf16>(m * n)?);
        let mut kept = Vec::new();
        let mut side = |which: usize, rows: &[i64]| {
            let buffers = (gpu.upload(&weights[which])?, gpu.upload(&biases[which])?, gpu.upload(rows)?);
            let mut side = Side::new(buffers.0.address, buffers.2.address, rows.len() as u32);
            side.bias = Some(buffers.1.address);
            kept.push(buffers);
            anyhow::Ok(side)
        };
        let operands = Operands::new(a.address, c.address, side(0, lists.0)?, side(1, lists.1)?);
        // SAFETY: the context is current, the buffers have these sizes, and the lists name each row once.
        unsafe { product.launch(gpu.stream(), operands) }?;

        let wanted = (0..m * n).map(|at| {
            let (row, column) = (at / n, at % n);
            let which = usize::from(!lists.0.contains(&(row as i64)));
            let sum: f32 = (0..k).map(|i| x[row * k + i].to_f32() * weights[which][column * k + i].to_f32()).sum();
            sum + biases[which][column].to_f32()
        });
        assert!(
            relative_error(gpu.download(&c)?.into_iter().map(bf16::to_f32).zip(wanted)) < 0.004,
            "{text_count} text rows"
        );
    }
    Ok(())
}
