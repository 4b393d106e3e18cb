//! The layer's slow and obvious twin, and the tests that hold every path and tiling to it, bit for bit.

use half::bf16;

use crate::kernel::Kernel;
use crate::math::{Scale, narrow, silu};
use crate::weights::{BIAS, Code, HALF_PANEL, Matrix, PANEL};
use crate::{Batch, Config, Expert, Layer, Options, Path, Pool, Prefetch, Quant, Shape};

fn level(matrix: Matrix<'_>, panel: usize, column: usize, k: usize) -> i32 {
    let byte = matrix.weights(panel, 0..matrix.format.depth)[(k / 4 * HALF_PANEL + column % HALF_PANEL) * 4 + k % 4];
    i32::from(byte >> (column / HALF_PANEL * 4) & 15)
}

fn weight(matrix: Matrix<'_>, panel: usize, column: usize, k: usize) -> i32 {
    let Some(shift) = matrix.format.group_shift else {
        return i32::from(matrix.weights(panel, 0..matrix.format.depth)[(k / 4 * PANEL + column) * 4 + k % 4]) - BIAS;
    };
    let code = Code(matrix.codes(panel)[(k >> shift) * PANEL + Code::position(column)]);
    level(matrix, panel, column, k) * code.step() - code.origin()
}

/// Quantises `vector`, and gives `factor` times its product with any column of `matrix`.
fn times<'a>(matrix: Matrix<'a>, vector: &[f32], factor: f32) -> impl Fn(usize, usize) -> f32 + use<'a> {
    let scale = Scale::of(vector, |value| value);
    let quantised: Vec<i32> = vector.iter().map(|&value| scale.quantise(value).into()).collect();
    move |panel, column| {
        let sum: i32 = quantised.iter().enumerate().map(|(k, value)| value * weight(matrix, panel, column, k)).sum();
        sum as f32 * matrix.scales(panel)[column] * (scale.value * factor)
    }
}

fn forward(layer: &Layer, batch: &Batch<'_>, output: &mut [bf16]) {
    let (shape, formats) = (layer.shape(), &layer.extent.formats);
    for (token, output) in output.chunks_mut(shape.hidden).enumerate() {
        let Batch { input, ids, weights, incremental } = batch.slice(shape, token..token + 1);
        let input: Vec<f32> = input.iter().map(|value| value.to_f32()).collect();
        let mut totals = vec![0.0; shape.hidden];
        for slot in (0..shape.experts).filter(|&slot| layer.served[slot]) {
            for (_, &factor) in ids.iter().zip(weights).filter(|&(&id, _)| id == slot as i64) {
                let gate_up = times(formats.gate_up(&layer.packed, slot), &input, 1.0);
                let gated: Vec<f32> = (0..shape.intermediate)
                    .map(|at| (at / HALF_PANEL, at % HALF_PANEL))
                    .map(|(panel, column)| silu(gate_up(panel, column)) * gate_up(panel, HALF_PANEL + column))
                    .collect();
                let down = times(formats.down(&layer.packed, slot), &gated, factor);
                for (at, total) in totals.iter_mut().enumerate() {
                    *total += down(at / PANEL, at % PANEL);
                }
            }
        }
        for (output, total) in output.iter_mut().zip(totals) {
            *output = narrow(if incremental { output.to_f32() + total } else { total });
        }
    }
}

fn kernels() -> Vec<(Path, Kernel)> {
    Path::available().map(|path| (path, Kernel::new(path).unwrap())).chain([(Path::Amx, Kernel::SOFT_TILES)]).collect()
}

fn values(rng: &mut fastrand::Rng, len: usize) -> Vec<bf16> {
    (0..len).map(|_| bf16::from_f32(rng.f32() + rng.f32() + rng.f32() - 1.5)).collect()
}

fn load(shape: Shape, quant: Quant, options: &Options, mut draw: impl FnMut(usize) -> Vec<bf16>) -> Layer {
    let mut layer = Layer::new(shape, quant, &Pool::new(3).unwrap(), options).unwrap();
    for index in 0..shape.experts {
        let [gate, up, down] = [(); 3].map(|()| draw(shape.hidden * shape.intermediate));
        layer.load_expert(index, &Expert::new(&gate, &up, &down)).unwrap();
    }
    layer
}

fn random_config(rng: &mut fastrand::Rng) -> Config {
    let mut block = |step: u32| if rng.u8(..5) == 0 { 4096 } else { step * rng.u32(1..=4) };
    Config {
        n_block_up_gate: block(16),
        n_block_down: block(32),
        n_block: block(32),
        m_block: block(19) - 18,
        k_block: block(64),
        n_block_up_gate_prefi: block(16),
        n_block_down_prefi: block(32),
        path: Path::Portable,
        micro_tile: rng.u32(1..=32),
        prefetch: [Prefetch::Off, Prefetch::L1, Prefetch::L2][rng.usize(..3)],
        threads: rng.u32(1..=4),
    }
}

/// Runs every kernel with each of `configs` on an output that starts as `before`.
fn assert_like_twin(layer: &Layer, configs: &[Config], batch: &Batch<'_>, before: &[bf16]) {
    let bits = |values: &[bf16]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
    let mut want = before.to_vec();
    forward(layer, batch, &mut want);
    for config in configs {
        layer.prepare(&Config { path: Path::Portable, ..*config }).unwrap();
        for (path, kernel) in kernels() {
            let mut got = before.to_vec();
            layer.run(&Config { path, ..*config }, kernel, batch, &mut got).unwrap();
            assert!(bits(&got) == bits(&want), "{kernel:?} differs on {layer:?}, {} values, {config:?}", got.len());
        }
    }
}

#[test]
fn ragged_layers_under_random_tilings() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for case in 0..60 {
        let experts = rng.usize(1..=5);
        let shape = Shape::new(experts, rng.usize(1..=300), rng.usize(1..=200), rng.usize(1..=experts.min(3))).unwrap();
        let skipped = if case % 4 == 3 { vec![rng.usize(..experts)] } else { Vec::new() };
        let options = Options { max_len: [4096, 4096, 23, 1][rng.usize(..4)], skipped, ..Options::default() };
        let layer = load(shape, Quant::ALL[case % Quant::ALL.len()], &options, |len| values(rng, len));
        for tokens in [1, rng.usize(2..=90)] {
            // Some ids are out of range, and some name an expert twice.
            let ids: Vec<_> = (0..tokens * shape.top_k).map(|_| rng.i64(-1..=experts as i64)).collect();
            let weights: Vec<_> = ids.iter().map(|_| rng.f32() - 0.2).collect();
            let (input, before) = (values(rng, tokens * shape.hidden), values(rng, tokens * shape.hidden));
            let batch = Batch::new(&input, &ids, &weights).incremental(rng.bool());
            assert_like_twin(&layer, &[(); 3].map(|()| random_config(rng)), &batch, &before);
        }
    }
}

#[test]
fn every_tile_height_alone_and_followed_by_others() {
    let (rng, shape) = (&mut fastrand::Rng::with_seed(2), Shape::new(1, 130, 70, 1).unwrap());
    for quant in [Quant::Int8, Quant::INT4] {
        let layer = load(shape, quant, &Options::default(), |len| values(rng, len));
        for tokens in 1..=66 {
            let input = values(rng, tokens * shape.hidden);
            let configs = [1, tokens.div_ceil(2).min(32), 32].map(|micro_tile| Config {
                micro_tile: micro_tile as u32,
                k_block: 128,
                ..layer.config(tokens)
            });
            assert_like_twin(&layer, &configs, &Batch::new(&input, &vec![0; tokens], &vec![1.0; tokens]), &input);
        }
    }
}

#[test]
fn extreme_values_do_not_saturate() {
    let (rng, shape) = (&mut fastrand::Rng::with_seed(3), Shape::new(1, 65536, 1, 1).unwrap());
    for quant in [Quant::Int8, Quant::INT4] {
        for sign in [bf16::ONE, bf16::NEG_ONE] {
            let layer = load(shape, quant, &Options::default(), |len| vec![sign; len]);
            let mut input = [bf16::ONE, bf16::NEG_ONE].map(|value| vec![value; shape.hidden]).concat();
            input.extend((0..4 * shape.hidden).map(|_| if rng.bool() { bf16::ONE } else { bf16::NEG_ONE }));
            assert_like_twin(&layer, &[layer.config(6)], &Batch::new(&input, &[0; 6], &[1.0; 6]), &input);
        }
    }
}

#[test]
fn every_path_packs_the_same_bytes_and_int4_uses_all_its_levels() {
    let shape = Shape::new(1, 200, 40, 1).unwrap();
    for quant in Quant::ALL {
        let pack = |path| {
            let rng = &mut fastrand::Rng::with_seed(4);
            load(shape, quant, &Options { path: Some(path), ..Options::default() }, |len| values(rng, len))
        };
        let layer = pack(Path::Portable);
        assert!(Path::available().all(|path| *pack(path).packed == *layer.packed));
        if quant != Quant::Int8 {
            let matrix = layer.extent.formats.gate_up(&layer.packed, 0);
            let seen = (0..PANEL * 192).fold(0, |seen, at| seen | 1 << level(matrix, 0, at % PANEL, at / PANEL));
            assert_eq!(seen, 0xffff);
        }
    }
}
