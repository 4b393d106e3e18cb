use serde_json::{Value, json};
use tiletune_shapes::Conventions::{Sglang, Vllm};
use tiletune_shapes::{ActivationDtype, Error, Model, Overrides, Parallel};

use crate::{config, model, parallel, summary};

fn base() -> Value {
    config(
        json!({"intermediate_size": 3000, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512,
        "first_k_dense_replace": 1, "n_shared_experts": 1}),
    )
}

/// Asks a model everything, and returns the errors.
fn errors(model: &Model, parallel: Parallel) -> Vec<Error> {
    model.notes();
    let answers = [
        model.activation_dtype().err(),
        model.linear_layers(parallel).err(),
        model.moe_layers(parallel, Vllm).err(),
        model.moe_layers(parallel, Sglang).err(),
    ];
    answers.into_iter().flatten().collect()
}

#[test]
fn configs_as_people_save_them_give_the_same_shapes() {
    let clean = serde_json::to_string_pretty(&base()).unwrap();
    let messy = clean.replace("1024", "1024.0").replace("512", "\"512\"").replacen(
        '{',
        "\u{feff}{\"limit\": [0.0, Infinity],",
        1,
    );
    let messy = messy.replace('\n', "\r\n");
    for bytes in [messy.encode_utf16().flat_map(u16::to_le_bytes).collect(), messy.into_bytes()] {
        let read = Model::from_json("test", bytes, &Overrides::default()).unwrap();
        assert_eq!(summary(&read, parallel(2, 1), Vllm), summary(&model(&base()), parallel(2, 1), Vllm));
        assert_eq!(read.quirks().count(), 1);
    }
}

#[test]
fn a_bad_field_is_named_with_its_remedy() {
    #[rustfmt::skip]
    let cases = [
        ("hidden_size", json!(0), "hidden_size is 0, but must be a whole number from 1 to 16777216; set it with --hidden-size"),
        ("hidden_size", json!(-8), "hidden_size is -8"),
        ("hidden_size", json!(1024.5), "hidden_size is 1024.5"),
        ("hidden_size", json!(1e30), "hidden_size is 1e"),
        ("hidden_size", json!(1001), "8 heads do not divide the hidden size 1001; supply it with --head-dim"),
        ("hidden_size", Value::Null, "hidden_size is not given; supply it with --hidden-size"),
        ("head_dim", json!(1 << 24), "a width of qkv comes to 201326592"),
        ("num_hidden_layers", json!(1_000_000), "at most 2048 layers"),
        ("num_key_value_heads", json!(3), "a divisor of the 8 attention heads"),
        ("num_attention_heads", json!(1), "1 attention heads do not divide by 2"),
        ("num_experts_per_tok", json!(9), "at most the 8 experts; set it with --top-k"),
        ("n_routed_experts", Value::Null, "supply it with --num-experts"),
        ("moe_intermediate_size", Value::Null, "supply it with --moe-intermediate-size"),
        ("moe_intermediate_size", json!([512, 256]), "one value, or one for each layer"),
        ("moe_intermediate_size", json!(511), "do not divide by 2"),
        ("kv_lora_rank", json!(512), "supply it with --set qk_nope_head_dim=VALUE"),
        ("torch_dtype", json!("bflaot16"), "did you mean bfloat16?"),
        ("hybrid_override_pattern", json!("M?"), "must be made of M"),
        ("quantization", json!({"qformat_weight": "fp8_e4m3", "qscheme_act": "BLOCK"}), "qscheme_weight is null"),
        ("quantization_config", json!({"quant_method": "fp8", "weight_block_size": [128, 0]}), "weight_block_size is [128,0]"),
    ];
    for (field, value, message) in cases {
        let mut config = base();
        config[field] = value;
        let error = errors(&model(&config), parallel(2, 1)).first().expect(message).to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn bad_flags_are_refused() {
    assert!([(0, 1), (1, 0), (1, 8), (8, 3)].iter().all(|&(tp, ep)| Parallel::new(tp, ep).is_err()));
    assert!("fp61".parse::<ActivationDtype>().unwrap_err().to_string().ends_with("did you mean fp16?"));
    assert!("complex64".parse::<ActivationDtype>().unwrap_err().to_string().ends_with("is neither bf16 nor fp16"));
    let mut overrides = Overrides::default();
    assert!(overrides.set("hidden_size").is_err());
    overrides.top_k = Some(0);
    assert_eq!(Model::from_overrides(&overrides).unwrap_err().to_string(), "--top-k must be at least 1");
}

/// Set `FUZZ_ROUNDS` for a longer run.
#[test]
fn mutated_configs_give_sound_shapes_or_one_line_errors() {
    // Every spelling that the crate reads, and every word of a quantisation config.
    let quoted = |source: &'static str| source.split('"').skip(1).step_by(2).collect::<Vec<_>>();
    let (fields, words) =
        (quoted(include_str!("../../src/config/fields.rs")), quoted(include_str!("../../src/quant/methods.rs")));
    let values = json!([0, 1, 2, 3, 8, 64, -1, 0.5, 16_777_216, u64::MAX, true, false, null, "", "M*E-", "1,2", "a\nb", "re:(",
        "mamba", "deepseek_v2", [], [0, 1], [128, 128], [[1]], ["*", "re:.*", "é."], {}, {"hidden_size": 4}]);
    let values = values.as_array().unwrap();

    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..std::env::var("FUZZ_ROUNDS").map_or(500, |rounds| rounds.parse().unwrap()) {
        let mut config = base();
        config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
        for _ in 0..rng.usize(..3) {
            let word = Value::from(*rng.choice(&words).unwrap());
            config["quantization_config"][rng.choice(&words).unwrap()] =
                if rng.bool() { word } else { rng.choice(values).unwrap().clone() };
        }
        for _ in 0..rng.usize(1..12) {
            let sizes_only = &values[..if rng.bool() { 9 } else { values.len() }];
            config[rng.choice(&fields).unwrap()] = rng.choice(sizes_only).unwrap().clone();
        }
        let tp = rng.choice([1, 2, 8, u32::MAX]).unwrap();
        let parallel = parallel(tp, if rng.bool() { tp } else { 1 });
        let errors = match Model::from_json("test", config.to_string(), &Overrides::default()) {
            Ok(model) => {
                for layer in model.linear_layers(parallel).unwrap_or_default() {
                    assert!(layer.k > 0 && layer.n == layer.slices.iter().sum::<u32>(), "{config}");
                }
                errors(&model, parallel)
            }
            Err(error) => vec![error],
        };
        assert!(errors.iter().all(|error| error.to_string().lines().count() == 1), "{config}");
    }
}
