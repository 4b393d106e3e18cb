//! The layer's contract, through its public interface.

use fastrand::Rng;
use tiletune_cpu_moe::{
    Activation, Batch, Config, Error, Expert, Group, Layer, Options, Path, Pool, Quant, Shape, bf16, f16,
};
use tiletune_tunecfg::Table;

fn normal(rng: &mut Rng, len: usize, deviation: f32) -> Vec<bf16> {
    let mut draw = || deviation * (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
    (0..len).map(|_| bf16::from_f32(draw())).collect()
}

/// Unquantised experts, and some routed tokens.
struct Model {
    shape: Shape,
    matrices: Vec<[Vec<bf16>; 3]>,
    input: Vec<bf16>,
    ids: Vec<i64>,
    weights: Vec<f32>,
}

impl Model {
    fn new(shape: Shape, tokens: usize) -> Self {
        let rng = &mut Rng::with_seed(7);
        let len = shape.hidden() * shape.intermediate();
        let matrices = (0..shape.experts()).map(|_| [(); 3].map(|()| normal(rng, len, 0.02))).collect();
        let ids: Vec<_> = (0..tokens * shape.top_k()).map(|_| rng.i64(0..shape.experts() as i64)).collect();
        let weights = ids.iter().map(|_| 0.1 + rng.f32()).collect();
        Self { shape, matrices, input: normal(rng, tokens * shape.hidden(), 1.0), ids, weights }
    }

    fn small() -> Self {
        Self::new(Shape::new(4, 100, 70, 2).unwrap(), 9)
    }

    fn expert(&self, index: usize) -> Expert<'_> {
        let [gate, up, down] = &self.matrices[index];
        Expert::new(gate, up, down)
    }

    fn layer(&self, quant: Quant, options: &Options) -> Layer {
        let mut layer = Layer::new(self.shape, quant, &Pool::new(2).unwrap(), options).unwrap();
        (0..self.shape.experts()).for_each(|index| layer.load_expert(index, &self.expert(index)).unwrap());
        layer
    }

    fn run(&self, layer: &Layer, ids: &[i64]) -> Vec<bf16> {
        let mut output = vec![bf16::NAN; self.input.len()];
        layer.forward(&Batch::new(&self.input, ids, &self.weights), &mut output).unwrap();
        output
    }

    /// Mean absolute error over mean absolute reference.
    fn error(&self, quant: Quant) -> f64 {
        self.error_of(&self.layer(quant, &Options::default()))
    }

    fn error_of(&self, layer: &Layer) -> f64 {
        let (hidden, top_k) = (self.shape.hidden(), self.shape.top_k());
        let mut want = vec![0.0; self.input.len()];
        for (pair, (&id, weight)) in self.ids.iter().zip(&self.weights).enumerate() {
            let row = pair / top_k * hidden..(pair / top_k + 1) * hidden;
            let result = self.expert(id as usize).reference(self.shape, &self.input[row.clone()]).unwrap();
            want[row].iter_mut().zip(result).for_each(|(want, value)| *want += weight * value);
        }
        let got = self.run(layer, &self.ids);
        let difference: f32 = want.iter().zip(got).map(|(want, got)| (want - got.to_f32()).abs()).sum();
        f64::from(difference / want.iter().map(|want| want.abs()).sum::<f32>())
    }
}

fn options(change: impl FnOnce(&mut Options)) -> Options {
    let mut options = Options::default();
    change(&mut options);
    options
}

#[test]
fn each_quantisation_is_within_its_tolerance_and_finer_ones_are_closer() {
    let model = Model::new(Shape::new(2, 1000, 500, 2).unwrap(), 8);
    let groups = [Group::Of32, Group::Of64, Group::Of128, Group::Row].map(Quant::Int4);
    let mut finer = 0.0;
    for quant in [Quant::Int8].into_iter().chain(groups) {
        let error = model.error(quant);
        assert!(finer < error && error < quant.tolerance(), "{quant}: {error}");
        assert_eq!(quant.to_string().parse::<Quant>().unwrap(), quant);
        finer = error;
    }
}

#[test]
fn outlying_weights_and_channels_do_no_harm() {
    let mut model = Model::new(Shape::new(2, 1024, 512, 2).unwrap(), 8);
    for weight in model.matrices.iter_mut().flatten().flat_map(|matrix| matrix.iter_mut().step_by(499)) {
        *weight = bf16::from_f32(0.3_f32.copysign(weight.to_f32()));
    }
    model.input.iter_mut().step_by(512).for_each(|value| *value = bf16::from_f32(30.0));
    let (int8, int4) = (model.error(Quant::Int8), model.error(Quant::INT4));
    assert!(int8 < 0.02 && int4 < 0.135, "{int8} and {int4}");
}

#[test]
fn biases_and_other_activations_follow_plain_arithmetic() {
    let (model, rng) = (Model::new(Shape::new(1, 300, 150, 1).unwrap(), 6), &mut Rng::with_seed(1));
    let floats = |values: &[bf16]| values.iter().map(|value| value.to_f32()).collect::<Vec<_>>();
    let [gate, up, down] = model.matrices[0].each_ref().map(|matrix| floats(matrix));
    let biases = [150, 150, 300].map(|len| floats(&normal(rng, len, 0.3)));
    let times = |matrix: &[f32], bias: &[f32], vector: &[f32]| -> Vec<f32> {
        let dot = |row: &[f32]| row.iter().zip(vector).map(|(a, b)| a * b).sum::<f32>();
        matrix.chunks(vector.len()).zip(bias).map(|(row, bias)| dot(row) + bias).collect()
    };
    let clamped = Activation::ClampedSwiglu { alpha: 1.7, limit: 0.4, offset: 1.0 };
    for activation in [clamped, Activation::ReluSquared] {
        let options = options(|options| (options.activation, options.biases) = (activation, true));
        let mut layer = Layer::new(model.shape, Quant::Int8, &Pool::new(2).unwrap(), &options).unwrap();
        let (own_gate, own_bias) = if activation == clamped { (&gate[..], &biases[0][..]) } else { (&[][..], &[][..]) };
        let expert = Expert::of(own_gate, &up, &down);
        let refusal = layer.load_expert(0, &expert).unwrap_err();
        assert_eq!(refusal.to_string(), "expert 0 has no biases, but the layer's options have them");
        layer.load_expert(0, &expert.with_biases(own_bias, &biases[1], &biases[2])).unwrap();
        let (input, got) = (floats(&model.input), floats(&model.run(&layer, &model.ids)));
        for ((token, got), weight) in input.chunks(300).zip(got.chunks(300)).zip(&model.weights) {
            let pairs = times(&gate, &biases[0], token).into_iter().zip(times(&up, &biases[1], token));
            let activate = |(g, u): (f32, f32)| match activation == clamped {
                true => g.min(0.4) / (1.0 + (-1.7 * g.min(0.4)).exp()) * (u.clamp(-0.4, 0.4) + 1.0),
                false => u.max(0.0).powi(2),
            };
            let want = times(&down, &biases[2], &pairs.map(activate).collect::<Vec<_>>());
            assert!(want.iter().zip(got).all(|(want, got)| (weight * want - got).abs() < 0.01), "{activation:?}");
        }
    }
}

#[test]
fn every_type_of_activations_and_ids_gives_the_same_sums() {
    let mut model = Model::small();
    // Values that f16 holds too.
    model.input.iter_mut().filter(|value| value.to_f32().abs() < 0.01).for_each(|value| *value = bf16::ZERO);
    model.ids[3] = -1;
    let layer = model.layer(Quant::Int8, &Options::default());
    let wide: Vec<_> = model.input.iter().map(|value| value.to_f32()).collect();
    let halves: Vec<_> = wide.iter().copied().map(f16::from_f32).collect();
    let (signed, unsigned): (Vec<_>, Vec<_>) = model.ids.iter().map(|&id| (id as i32, id as u32)).unzip();

    let (mut sums, mut rounded) = (vec![f32::NAN; wide.len()], vec![f16::ONE; wide.len()]);
    layer.forward_into(&Batch::of(&wide, &unsigned, &model.weights), &mut sums).unwrap();
    layer.forward_into(&Batch::of(&halves, &signed, &model.weights).incremental(true), &mut rounded).unwrap();
    assert_eq!(model.run(&layer, &model.ids), sums.iter().copied().map(bf16::from_f32).collect::<Vec<_>>());
    assert_eq!(rounded, sums.iter().map(|sum| f16::from_f32(sum + 1.0)).collect::<Vec<_>>());
}

#[test]
fn a_borrowed_pool_serves_calls_from_its_own_threads() {
    use rayon::prelude::*;
    let model = Model::new(Shape::new(3, 260, 130, 3).unwrap(), 40);
    let want = model.run(&model.layer(Quant::INT4, &Options::default()), &model.ids);
    for threads in [1, 3] {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
            let pool = Pool::borrowing(3, rayon::spawn).unwrap();
            let mut layer = Layer::new(model.shape, Quant::INT4, &pool, &Options::default()).unwrap();
            (0..3).for_each(|index| layer.load_expert(index, &model.expert(index)).unwrap());
            layer.set_config(Config::new(model.shape, Path::best(), 3)).unwrap();
            (0..60).into_par_iter().for_each(|_| assert_eq!(model.run(&layer, &model.ids), want));
        });
    }
}

#[test]
fn a_saved_layer_comes_back_with_its_slots_or_with_new_ones() {
    let (model, folder, pool) = (Model::small(), tempfile::tempdir().unwrap(), Pool::new(2).unwrap());
    let file = folder.path().join("new/0.experts");
    let open = |options: &Options| Layer::open(&file, &pool, options);
    let chosen = options(|options| {
        (options.expert_map, options.skipped, options.activation) = (Some(vec![3, 2, 1, 0]), vec![1], Activation::Gelu);
    });
    let layer = model.layer(Quant::INT4, &chosen);
    layer.save(&file).unwrap();
    assert_eq!(model.run(&open(&Options::default()).unwrap(), &model.ids), model.run(&layer, &model.ids));

    let mut other = options(|options| (options.expert_map, options.skipped) = (Some(vec![0, 0, 2, 3]), vec![2]));
    let mapped = open(&other).unwrap();
    other.activation = Activation::Gelu;
    // The open layer outlives its file.
    layer.save(&file).unwrap();
    assert_eq!(model.run(&mapped, &model.ids), model.run(&model.layer(Quant::INT4, &other), &model.ids));
    other.skipped.clear();
    assert!(open(&other).unwrap_err().to_string().ends_with("0.experts: it does not hold expert 2"));
}

/// The samples are this model's experts, as version 1 of the format holds them.
#[test]
fn layers_saved_in_version_1_still_open() {
    let model = Model::new(Shape::new(1, 200, 16, 1).unwrap(), 9);
    for quant in [Quant::Int8, Quant::INT4] {
        let file = format!("{}/tests/samples/{quant}-v1.experts", env!("CARGO_MANIFEST_DIR"));
        let layer = Layer::open(file, &Pool::new(1).unwrap(), &Options::default()).unwrap();
        assert!(model.error_of(&layer) < quant.tolerance(), "{quant}");
    }
}

#[test]
fn a_saved_layer_that_is_not_whole_is_refused() {
    let (folder, pool) = (tempfile::tempdir().unwrap(), Pool::new(1).unwrap());
    let file = folder.path().join("0.experts");
    Model::small().layer(Quant::Int8, &Options::default()).save(&file).unwrap();
    let whole = std::fs::read(&file).unwrap();
    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 2], &whole[at + 1..]].concat();
    for (bytes, reason) in [
        (Vec::new(), "it is not a file of saved experts"),
        (flipped(16), "its format is version 3, and this build reads version 1"),
        (flipped(23), "its description is damaged"),
        (flipped(40), "its description is damaged"),
        (flipped(whole.len() - 1), "expert 3 is damaged: its checksum differs"),
        (whole[..70000].to_vec(), &format!("it has 70000 bytes, but should have {}", whole.len())),
    ] {
        std::fs::write(&file, bytes).unwrap();
        let refusal = Layer::open(&file, &pool, &Options::default()).unwrap_err();
        assert_eq!(refusal.to_string(), format!("cannot load {}: {reason}", file.display()));
    }
}

#[test]
fn ids_out_of_range_and_skipped_slots_add_nothing() {
    let mut model = Model::small();
    let whole = model.layer(Quant::Int8, &Options::default());
    let skipping = model.run(&model.layer(Quant::Int8, &options(|options| options.skipped = vec![1])), &model.ids);
    for stand_in in [-1, 4, i64::MIN, i64::MAX] {
        let ids: Vec<_> = model.ids.iter().map(|&id| if id == 1 { stand_in } else { id }).collect();
        assert_eq!(model.run(&whole, &ids), skipping);
    }
    assert_ne!(model.run(&whole, &model.ids), skipping);
    assert!(model.run(&whole, &[-1; 18]).iter().all(|&value| value == bf16::ZERO));

    model.weights.iter_mut().zip(&model.ids).filter(|(_, id)| **id == 1).for_each(|(weight, _)| *weight = 0.0);
    assert_eq!(model.run(&whole, &model.ids), skipping);
}

#[test]
fn ids_name_slots_and_the_map_fills_them() {
    let (model, map) = (Model::small(), [2, 0, 2, 1]);
    let mapped = model.layer(Quant::INT4, &options(|options| options.expert_map = Some(map.to_vec())));
    let stored: Vec<_> = model.ids.iter().map(|&slot| map[slot as usize] as i64).collect();
    assert_eq!(model.run(&mapped, &model.ids), model.run(&model.layer(Quant::INT4, &Options::default()), &stored));
}

#[test]
fn incremental_adds_to_the_output() {
    let model = Model::small();
    let layer = model.layer(Quant::Int8, &Options::default());
    let once = model.run(&layer, &model.ids);
    let mut twice = once.clone();
    layer.forward(&Batch::new(&model.input, &model.ids, &model.weights).incremental(true), &mut twice).unwrap();
    for (once, twice) in once.iter().zip(twice) {
        assert!((twice.to_f32() - 2.0 * once.to_f32()).abs() <= 0.02 * once.to_f32().abs());
    }
}

#[test]
fn a_token_that_is_zero_or_not_a_number_affects_only_itself() {
    let mut model = Model::small();
    let layer = model.layer(Quant::INT4, &Options::default());
    let before = model.run(&layer, &model.ids);
    model.input[..100].fill(bf16::ZERO);
    (model.input[150], model.input[250]) = (bf16::NAN, bf16::INFINITY);
    let after = model.run(&layer, &model.ids);
    assert!(after[..100].iter().all(|&value| value == bf16::ZERO));
    assert!(after[100..300].iter().all(|value| value.is_nan()));
    assert_eq!(after[300..], before[300..]);
}

#[test]
fn layers_of_different_shapes_share_a_pool_across_threads() {
    let pool = Pool::new(9).unwrap();
    std::thread::scope(|scope| {
        for model in [Model::small(), Model::new(Shape::new(3, 260, 130, 3).unwrap(), 40)] {
            let pool = &pool;
            scope.spawn(move || {
                let want = model.run(&model.layer(Quant::INT4, &Options::default()), &model.ids);
                let mut layer = Layer::new(model.shape, Quant::INT4, pool, &Options::default()).unwrap();
                (0..model.shape.experts()).for_each(|index| layer.load_expert(index, &model.expert(index)).unwrap());
                layer.set_config(Config::new(model.shape, Path::best(), 9)).unwrap();
                (0..50).for_each(|_| assert_eq!(model.run(&layer, &model.ids), want));
            });
        }
    });
}

#[test]
fn a_table_is_followed_by_nearest_key_and_a_forced_path_wins() {
    let model = Model::small();
    let mut layer = model.layer(Quant::Int8, &options(|options| options.path = Some(Path::Portable)));
    let entry = |k_block| {
        let mut config = Config::new(model.shape, Path::Amx, 2);
        config.k_block = k_block;
        config
    };
    layer.set_table(&Table::from_iter([(1, entry(64)), (32, entry(128))])).unwrap();
    assert_eq!([1, 16, 17, 9999].map(|tokens| layer.config(tokens).k_block), [64, 64, 128, 128]);
    assert_eq!(layer.config(1).path, Path::Portable);

    let refusal = layer.set_table(&Table::from_iter([(1, entry(256)), (32, entry(100))])).unwrap_err();
    assert_eq!(refusal.to_string(), "k_block is 100, but must be a multiple of 64 from 64 to 65536");
    assert_eq!(layer.config(1).k_block, 64);
}

#[test]
fn a_path_is_either_run_or_refused() {
    let shape = Model::small().shape;
    for &path in Path::ALL {
        assert_eq!(path.to_string().parse::<Path>().unwrap(), path);
        match Layer::new(shape, Quant::Int8, &Pool::new(1).unwrap(), &options(|options| options.path = Some(path))) {
            Ok(layer) => assert!(layer.config(1).path == path && Path::available().any(|other| other == path)),
            Err(error) => assert!(matches!(error, Error::Unsupported { .. }) && path.check().is_err()),
        }
    }
}

#[test]
fn misuse_is_refused_with_the_reason() {
    fn says<T: std::fmt::Debug>(result: Result<T, Error>, message: &str) {
        assert_eq!(result.unwrap_err().to_string(), message);
    }
    let (mut model, pool) = (Model::small(), Pool::new(1).unwrap());
    let new = |options: &Options| Layer::new(model.shape, Quant::Int8, &pool, options);
    says(Shape::new(4, 0, 8, 2), "hidden_size is 0, but must be from 1 to 65536");
    says(Shape::new(4, 8, 8, 5), "num_experts_per_tok is 5, but must be from 1 to 4");
    says(Pool::new(0), "threads is 0, but must be from 1 to 1024");
    says(new(&options(|options| options.skipped = vec![4])), "a skipped slot is 4, but must be below 4");
    let short_map = options(|options| options.expert_map = Some(vec![0]));
    says(new(&short_map), "expert_map has 1 elements, but the layer's shape calls for 4");

    let mut layer = new(&Options::default()).unwrap();
    let forward = |layer: &Layer, ids: &[i64]| {
        layer.forward(&Batch::new(&[bf16::ONE; 100], ids, &[1.0; 2]), &mut [bf16::ZERO; 100])
    };
    says(
        layer.load_expert(0, &Expert::new(&[], &[], &[])),
        "gate has 0 elements, but the layer's shape calls for 7000",
    );
    says(layer.load_expert(99, &model.expert(0)), "the expert is 99, but must be below 4");
    let mut mapped = Options::default();
    mapped.expert_map = Some((0..model.shape.experts()).collect());
    new(&mapped).unwrap().load_expert(99, &model.expert(0)).unwrap();
    (0..3).for_each(|index| layer.load_expert(index, &model.expert(index)).unwrap());
    says(forward(&layer, &[0, 1]), "expert 3 has not been loaded");
    layer.load_expert(3, &model.expert(3)).unwrap();
    says(forward(&layer, &[0]), "ids has 1 elements, but the layer's shape calls for 2");
    layer.forward(&Batch::new(&[], &[], &[]), &mut []).unwrap();

    model.matrices[2][1][6999] = bf16::INFINITY;
    says(layer.load_expert(2, &model.expert(2)), "the up matrix of expert 2 has a weight that is not finite");
    says(forward(&layer, &[0, 1]), "expert 2 has not been loaded");
}
