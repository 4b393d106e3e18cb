//! The layer's slow and obvious twin, and the tests that hold every path and tiling to it, bit for bit.
//!
//! The tests also run the AMX path's logic on a tile unit written in Rust, on any machine.

use half::bf16;

use crate::kernel::Kernel;
use crate::math::{Scale, narrow};
use crate::pack::Source;
use crate::weights::{BIAS, Code, Form, GROUP, HALF_PANEL, Kept, KeptGroup, Matrix, PANEL};
use crate::{Activation, Batch, Config, Expert, Layer, Options, Path, Pool, Prefetch, Quant, Shape};

const KEPT: [Kept; 5] =
    [Kept::Centred { shift: 5 }, Kept::Zeroed { shift: 7 }, Kept::Nested, Kept::Fp4, Kept::Centred { shift: 16 }];

fn level(matrix: Matrix<'_>, panel: usize, column: usize, k: usize) -> u8 {
    let byte = matrix.weights(panel, 0..matrix.format.depth)[(k / 4 * HALF_PANEL + column % HALF_PANEL) * 4 + k % 4];
    byte >> (column / HALF_PANEL * 4) & 15
}

fn weight(matrix: Matrix<'_>, panel: usize, column: usize, k: usize) -> i32 {
    match matrix.format.form {
        Form::Int8 => {
            i32::from(matrix.weights(panel, 0..matrix.format.depth)[(k / 4 * PANEL + column) * 4 + k % 4]) - BIAS
        }
        Form::Coded { shift } => {
            let code = Code(matrix.groups(panel)[(k >> shift) * PANEL + Code::position(column)]);
            code.value(level(matrix, panel, column, k)).into()
        }
        Form::Kept(kept) => kept.table()[usize::from(level(matrix, panel, column, k))].into(),
    }
}

/// Quantises `vector`, and gives its product with every column of `matrix`.
fn times(matrix: Matrix<'_>, mut vector: Vec<f32>) -> Vec<[f32; PANEL]> {
    let format = matrix.format;
    vector.resize(format.depth, 0.0);
    let whole = (!format.is_kept()).then(|| crate::quantise::ready(format.form, &mut vector));
    let size = format.depth / format.row_scales();
    let groups: Vec<_> =
        vector.chunks(size).map(|group| (group, whole.unwrap_or_else(|| Scale::symmetric(group)))).collect();
    let column = |panel: usize, column: usize| {
        let mut total = 0.0;
        for (start, (group, scale)) in (0..).step_by(size).zip(&groups) {
            let int8 = group.iter().map(|&value| i32::from(scale.quantise(value)));
            let sum: i32 = (start..).zip(int8.clone()).map(|(k, int8)| int8 * weight(matrix, panel, column, k)).sum();
            total += match format.form {
                Form::Kept(kept) => {
                    let [steps, drops] = kept.load(matrix.groups(panel), start);
                    sum as f32 * steps[column] * scale.step - drops[column] * (scale.step * int8.sum::<i32>() as f32)
                }
                _ => sum as f32 * scale.step,
            };
        }
        let (value, (row, scale)) = (total * matrix.scales(panel)[column] + matrix.biases(panel)[column], groups[0]);
        let [centres, totals] = matrix.centres(panel);
        let sum: i32 = row.iter().map(|&value| i32::from(scale.quantise(value))).sum();
        value + (centres[column] * (scale.step * sum as f32) + totals[column] * scale.centre)
    };
    (0..format.panels).map(|panel| std::array::from_fn(|at| column(panel, at))).collect()
}

fn forward(layer: &Layer, batch: &Batch<'_>, output: &mut [bf16]) {
    let (shape, formats) = (layer.shape(), &layer.extent.formats);
    for (token, output) in output.chunks_mut(shape.hidden).enumerate() {
        let Batch { input: given, ids, weights, incremental } = batch.slice(shape, token..token + 1);
        let (mut input, mut totals) = (vec![0.0; shape.hidden], vec![0.0; shape.hidden]);
        given.read(0, &mut input);
        for (slot, home) in layer.homes.iter().enumerate().filter_map(|(slot, home)| Some((slot, (*home)?))) {
            for (_, &factor) in weights.iter().enumerate().filter(|&(at, _)| ids.get(at) == slot as i64) {
                let mut gated = vec![0.0; formats.down.depth];
                let gate_up = times(formats.gate_up(&layer.packed, home), input.clone());
                for (values, results) in gate_up.iter().zip(gated.chunks_mut(formats.panel_results())) {
                    layer.activation.apply(values, results);
                }
                gated.truncate(shape.intermediate);
                for (total, value) in
                    totals.iter_mut().zip(times(formats.down(&layer.packed, home), gated).as_flattened())
                {
                    *total += value * factor;
                }
            }
        }
        for (output, total) in output.iter_mut().zip(totals) {
            *output = narrow(if incremental { output.to_f32() + total } else { total });
        }
    }
}

/// A matrix of random levels and scales, as a 4-bit checkpoint would hold it. Steps are bf16s.
struct Random(Kept, u64);

impl Source for Random {
    fn values(&self, row: usize, values: &mut [f32]) {
        let (mut levels, mut groups) =
            (vec![0; values.len()], vec![KeptGroup::default(); values.len().div_ceil(GROUP)]);
        self.levels(row, &mut levels, &mut groups);
        for ((group, levels), values) in groups.iter().zip(levels.chunks(GROUP)).zip(values.chunks_mut(GROUP)) {
            self.0.values(group, levels, values);
        }
    }

    fn levels(&self, row: usize, levels: &mut [u8], groups: &mut [KeptGroup]) {
        let rng = &mut fastrand::Rng::with_seed(self.1 << 20 | row as u64);
        levels.fill_with(|| rng.u8(..16));
        for run in groups.chunks_mut((1 << self.0.shift()) / GROUP) {
            let [step, drop] = [(); 2].map(|()| narrow((rng.f32() - 0.3) / (16 << rng.u8(..20)) as f32).to_f32());
            let zero = rng.u8(..=16);
            run.fill_with(|| match self.0 {
                Kept::Nested => KeptGroup { step, drop, step_factor: rng.u8(..64), zero: rng.u8(..64) },
                _ => KeptGroup { step, zero, ..KeptGroup::default() },
            });
        }
    }
}

fn load_random(shape: Shape, forms: [Form; 2], options: &Options) -> Layer {
    let mut layer = Layer::empty(shape, forms, &Pool::new(3).unwrap(), options).unwrap();
    let biases: Vec<_> = (0..shape.hidden + shape.intermediate + 2).map(|at| (at as f32).sin()).collect();
    for index in 0..shape.experts {
        let matrices = [0, 1, 2].map(|at| match forms[at / 2] {
            Form::Kept(kept) => Random(kept, (3 * index + at) as u64),
            _ => Random(Kept::Fp4, (3 * index + at) as u64),
        });
        let biases = options.biases.then(|| [0, 1, 2].map(|at| &biases[at..]));
        layer.pack(index, matrices.each_ref().map(|matrix| matrix as &dyn Source), biases).unwrap();
    }
    layer
}

fn kernels() -> Vec<(Path, Kernel)> {
    // An emulated run says which path it is there to test.
    assert!(std::env::var("TILETUNE_TEST_PATH").ok().is_none_or(|name| name == Path::best().to_string()));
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
        let activations =
            [Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::GPT_OSS, Activation::ReluSquared];
        let (max_len, activation) = ([4096, 4096, 23, 1][rng.usize(..4)], activations[rng.usize(..5)]);
        let options = Options { max_len, skipped, activation, biases: rng.bool(), ..Options::default() };
        let forms = [Quant::ALL.map(Form::from), KEPT.map(Form::Kept)].concat();
        let layer = load_random(shape, [forms[case % forms.len()], forms[rng.usize(..forms.len())]], &options);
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
    for form in [Form::Int8, Quant::INT4.into(), Form::Kept(Kept::Nested)] {
        let layer = load_random(shape, [form; 2], &Options::default());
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
    // A lone value in each block rotates into a row of equal magnitudes.
    let spikes =
        |sign: bf16, len: usize| (0..len).map(|at| if at % 4096 == 0 { sign } else { bf16::ZERO }).collect::<Vec<_>>();
    for quant in [Quant::Int8, Quant::INT4] {
        for sign in [bf16::ONE, bf16::NEG_ONE] {
            let layer = load(shape, quant, &Options::default(), |len| spikes(sign, len));
            let mut input = [bf16::ONE, bf16::NEG_ONE].map(|sign| spikes(sign, shape.hidden)).concat();
            input.extend((0..4 * 16).flat_map(|_| spikes(if rng.bool() { bf16::ONE } else { bf16::NEG_ONE }, 4096)));
            assert_like_twin(&layer, &[layer.config(6)], &Batch::new(&input, &[0; 6], &[1.0; 6]), &input);
        }
    }
}

#[test]
fn kept_weights_are_the_checkpoints_to_the_last_bit() {
    let shape = Shape::new(1, 2304, 32, 1).unwrap();
    for kept in KEPT {
        let layer = load_random(shape, [Form::Kept(kept); 2], &Options::default());
        let (matrix, mut want) = (layer.extent.formats.gate_up(&layer.packed, 0), vec![0.0; shape.hidden]);
        for column in 0..HALF_PANEL {
            Random(kept, 0).values(HALF_PANEL + column, &mut want);
            for (k, &want) in want.iter().enumerate() {
                let ([steps, drops], level) = (kept.load(matrix.groups(1), k), weight(matrix, 1, column, k));
                assert_eq!((steps[column] * level as f32 - drops[column]) * matrix.scales(1)[column], want, "{kept:?}");
            }
        }
        let input = values(&mut fastrand::Rng::with_seed(5), 7 * shape.hidden);
        assert_like_twin(&layer, &[layer.config(7)], &Batch::new(&input, &[0; 7], &[1.0; 7]), &input);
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
            let seen = (0..PANEL * 192).fold(0, |seen, at| seen | 1_u32 << level(matrix, 0, at % PANEL, at / PANEL));
            assert_eq!(seen, 0xffff);
        }
    }
}
