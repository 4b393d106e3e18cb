use anyhow::Result;
use half::bf16;
use tiletune::Catalog;
use tiletune::native::lora_csgmv::{Lora, LoraKernel, Operands, Prepared, Segments};
use tiletune_examples::{Gpu, normal_bf16, relative_error};

const INPUT: usize = 136;
const OFFSETS: [usize; 4] = [0, 72, 80, 104];
const OUTPUT: usize = 104;
const STRIDE: usize = 120;
const RANK: usize = 24;
const NARROW: usize = 3 * RANK;
/// More than a warp's lanes, which number the tiles.
const SLOTS: usize = 70;

/// A pool in which all that lies beyond an adapter's rank is NaN.
struct Pool {
    ranks: Vec<u32>,
    scalings: Vec<f32>,
    a: Vec<bf16>,
    b: Vec<bf16>,
}

impl Pool {
    fn new(random: &mut fastrand::Rng) -> Self {
        let ranks: Vec<u32> = (0..SLOTS).map(|slot| ((slot + RANK) % (RANK + 1)) as u32).collect();
        let (mut a, mut b) =
            (normal_bf16(random, SLOTS * NARROW * INPUT, 0.1), normal_bf16(random, SLOTS * OUTPUT * RANK, 0.3));
        for (slot, &rank) in ranks.iter().enumerate() {
            a[slot * NARROW * INPUT..][3 * rank as usize * INPUT..NARROW * INPUT].fill(bf16::NAN);
            b.chunks_mut(RANK).skip(slot * OUTPUT).take(OUTPUT).for_each(|row| row[rank as usize..].fill(bf16::NAN));
        }
        Self { ranks, scalings: (0..SLOTS).map(|_| 0.5 + random.f32()).collect(), a, b }
    }

    /// What a token adds to its row of the output.
    fn change(&self, slot: usize, x: &[bf16]) -> Vec<f32> {
        let dot = |x: &[bf16], weights: &[bf16]| {
            x.iter().zip(weights).map(|(x, weight)| x.to_f32() * weight.to_f32()).sum::<f32>()
        };
        let rank = self.ranks[slot] as usize;
        let shrunk: Vec<_> =
            (0..3 * rank).map(|n| bf16::from_f32(dot(x, &self.a[(slot * NARROW + n) * INPUT..]))).collect();
        let column = |n| {
            let slice = OFFSETS.partition_point(|&offset| offset <= n) - 1;
            self.scalings[slot] * dot(&shrunk[slice * rank..][..rank], &self.b[(slot * OUTPUT + n) * RANK..])
        };
        (0..OUTPUT).map(column).collect()
    }
}

/// The bounds, slots and permutation of a batch. Slots come in any order, with empty segments strewn among theirs.
fn cut(slot_of: &[usize], random: &mut fastrand::Rng) -> [Vec<u32>; 3] {
    let (mut bounds, mut slots, mut order, mut pool) = (vec![0], Vec::new(), Vec::new(), Vec::from_iter(0..SLOTS));
    random.shuffle(&mut pool);
    for slot in pool {
        let mut rows: Vec<u32> = (0..slot_of.len() as u32).filter(|&row| slot_of[row as usize] == slot).collect();
        random.shuffle(&mut rows);
        while !rows.is_empty() {
            let length = random.usize(..4).pow(2).min(rows.len());
            order.extend(rows.drain(..length));
            bounds.push(order.len() as u32);
            slots.push(if length == 0 { random.u32(..) } else { slot as u32 });
        }
    }
    [bounds, slots, order]
}

fn prepare(gpu: &Gpu, kernel: LoraKernel) -> Result<Prepared> {
    let slices = OFFSETS.windows(2).map(|pair| (pair[1] - pair[0]) as u32).collect();
    Ok(Prepared::new(
        &gpu.runtime,
        Lora::new(kernel, INPUT as u32, slices, RANK as u32),
        SLOTS as u32,
        &Catalog::new(),
    )?)
}

#[test]
#[ignore = "needs a GPU"]
fn adapters_of_every_rank_may_be_mixed_and_nothing_else_is_touched() -> Result<()> {
    let (gpu, mut random) = (Gpu::open()?, fastrand::Rng::with_seed(3));
    let (shrink, expand, pool) =
        (prepare(&gpu, LoraKernel::Shrink)?, prepare(&gpu, LoraKernel::Expand)?, Pool::new(&mut random));
    let (a, b, ranks, scalings) =
        (gpu.upload(&pool.a)?, gpu.upload(&pool.b)?, gpu.upload(&pool.ranks)?, gpu.upload(&pool.scalings)?);

    // Slot 0 has the pool's rank, and slot 1 has rank 0.
    for (tokens, used) in [(1, 0..1), (9, 1..2), (61, 0..SLOTS), (333, 69..70), (700, 0..SLOTS), (5000, 0..3)] {
        let slot_of: Vec<usize> = (0..tokens).map(|_| random.usize(used.clone())).collect();
        let [bounds, slots, order] = cut(&slot_of, &mut random);
        let lists = [gpu.upload(&bounds)?, gpu.upload(&slots)?, gpu.upload(&order)?];
        let segments = Segments::new(
            tokens as u32,
            slots.len() as u32,
            [lists[0].address, lists[1].address],
            ranks.address,
            lists[2].address,
        );
        let (x, base) = (normal_bf16(&mut random, tokens * INPUT, 1.0), normal_bf16(&mut random, tokens * STRIDE, 0.5));
        let (input, narrow, output) = (gpu.upload(&x)?, gpu.poisoned::<bf16>(tokens * NARROW)?, gpu.upload(&base)?);
        let mut onto = Operands::expand(narrow.address, b.address, output.address, scalings.address, segments);
        onto.output_stride = Some(STRIDE as u32);
        // SAFETY: the context is current, the buffers have these sizes, and the segments name each row once.
        let graph = gpu.capture(|stream| unsafe {
            shrink.launch(stream, Operands::shrink(input.address, a.address, narrow.address, segments))?;
            Ok(expand.launch(stream, onto)?)
        })?;
        graph.launch()?;

        let got = gpu.download(&output)?;
        for (row, (got, base)) in got.chunks(STRIDE).zip(base.chunks(STRIDE)).enumerate() {
            let changed = if pool.ranks[slot_of[row]] == 0 { 0 } else { OUTPUT };
            assert_eq!(got[changed..], base[changed..], "row {row} of {tokens}");
            let wanted = pool
                .change(slot_of[row], &x[row * INPUT..][..INPUT])
                .into_iter()
                .zip(base)
                .map(|(change, base)| change + base.to_f32());
            let error = relative_error(got.iter().map(|value| value.to_f32()).zip(wanted));
            assert!(error < 0.008, "row {row} of {tokens}: {error}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn operands_that_a_kernel_would_fault_on_are_refused() -> Result<()> {
    let gpu = Gpu::open()?;
    let (expand, zeros) = (prepare(&gpu, LoraKernel::Expand)?, gpu.upload(&[0_u32; 1024])?);
    let at = zeros.address;
    let sound = Operands::expand(at, at, at, at, Segments::new(1, 1, [at, at], at, at));
    let mut spoilt = [sound; 4];
    (spoilt[0].output, spoilt[1].scalings, spoilt[2].output_stride, spoilt[3].segments.ranks) =
        (at + 2, None, Some(108), 0);
    // SAFETY: the one segment is empty, so a launch reads only zeros of the lists.
    let launch = |operands| unsafe { expand.launch(gpu.stream(), operands) };
    for (operands, word) in spoilt.into_iter().zip(["output", "scalings", "output_stride", "list"]) {
        assert!(launch(operands).unwrap_err().to_string().contains(word), "{word}");
    }
    launch(sound)?;
    assert!(gpu.download(&zeros)?.into_iter().all(|word| word == 0));
    Ok(())
}
