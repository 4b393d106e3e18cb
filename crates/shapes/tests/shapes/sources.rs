use std::fs;
use std::path::Path;

use serde_json::json;
use tiletune_shapes::Conventions::{Sglang, Vllm};
use tiletune_shapes::{Model, Overrides, Parallel, QuantFormat};

use crate::{config, summary};

fn load(path: &Path) -> Model {
    Model::load(path.to_str().unwrap(), &Overrides::default()).unwrap()
}

#[test]
fn a_folder_or_its_config_brings_the_companion_files() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    fs::write(at("config.json"), config(json!({})).to_string()).unwrap();
    fs::copy(at("config.json"), at("other.json")).unwrap();
    fs::write(at("hf_quant_config.json"), r#"{"quantization": {"quant_algo": "FP8"}}"#).unwrap();
    let format = |path: &Path| load(path).quantization().unwrap().map(|stored| stored.format);
    assert_eq!(format(folder.path()), Some(QuantFormat::Fp8W8a8));
    assert_eq!(format(&at("config.json")), Some(QuantFormat::Fp8W8a8));
    assert_eq!(format(&at("other.json")), None);
}

#[test]
fn bagel_is_read_from_its_own_language_config() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("llm_config.json"), config(json!({})).to_string()).unwrap();
    for main in [json!({"name": ["anything"]}), json!({"model_type": "bagel", "llm_config": {"hidden_size": 8}})] {
        fs::write(folder.path().join("config.json"), main.to_string()).unwrap();
        let model = load(folder.path());
        assert_eq!((model.is_mot(), model.section(), model.hidden_size().unwrap()), (true, Some("llm_config"), 1024));
    }
}

#[test]
fn presets_answer_to_any_case_and_near_misses_are_suggested() {
    let load = |name| Model::load(name, &Overrides::default());
    assert_eq!(load("mixtral-8X7B-v0.1").unwrap().name(), "Mixtral-8x7B");
    for (name, message) in [
        ("DeepSeekV3", "did you mean DeepSeek-V3?"),
        ("qwen3-30b-a3", "did you mean Qwen3-30B-A3B?"),
        ("./nowhere/config.json", "no such file or folder"),
        ("../a", "no such file or folder"),
        ("", "no such file or folder"),
        (env!("CARGO_MANIFEST_DIR"), "the folder has no config.json"),
    ] {
        let error = load(name).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn overrides_win_under_any_spelling() {
    let mut overrides = Overrides::default();
    (overrides.num_experts, overrides.num_layers) = (Some(64), Some(5));
    for assignment in
        ["moe_topk=6", "kv_lora_rank=null", "n_shared_experts=0", "quantization_config.weight_block_size=[64,64]"]
    {
        overrides.set(assignment).unwrap();
    }
    let model = Model::load("DeepSeek-V3", &overrides).unwrap();
    let expected = "qkv 15360x7168*5, o 7168x8192*5, gate_up 18432x7168*3, down 7168x9216*3, moe 64/6 1024x7168*2";
    assert_eq!(summary(&model, crate::parallel(2, 1), Sglang), expected);
    assert_eq!(model.quantization().unwrap().unwrap().block_shape(), Some([64, 64]));

    let error = Model::load("DeepSeek-V3", overrides.set("kv_lora_rnak=1").unwrap()).unwrap_err();
    assert_eq!(error.to_string(), "--set kv_lora_rnak: no such field; did you mean kv_lora_rank?");
}

#[test]
fn a_model_needs_only_the_sizes_that_are_asked_about() {
    let mut overrides = Overrides::default();
    (overrides.hidden_size, overrides.moe_intermediate_size) = (Some(512), Some(128));
    let moe = |overrides: &Overrides| Model::from_overrides(overrides).unwrap().moe_layers(Parallel::SINGLE, Vllm);
    assert!(
        moe(&overrides).unwrap_err().to_string().ends_with("num_experts is not given; supply it with --num-experts")
    );
    overrides.num_experts = Some(4);
    assert!(moe(&overrides).unwrap_err().to_string().ends_with("--top-k"));
    overrides.top_k = Some(2);
    let layer = moe(&overrides).unwrap().remove(0);
    assert_eq!((layer.local_experts, layer.width, layer.hidden, layer.count), (4, 128, 512, None));

    let model = Model::from_overrides(&overrides).unwrap();
    assert!(model.linear_layers(Parallel::SINGLE).unwrap_err().to_string().ends_with("--num-heads"));
    assert!(model.num_layers().unwrap_err().to_string().ends_with("--num-layers"));
}

#[test]
fn a_folder_may_hold_only_mistrals_params() {
    let folder = tempfile::tempdir().unwrap();
    let params = json!({"dim": 512, "n_layers": 4, "n_heads": 4, "hidden_dim": 768, "quantization": {"qformat_weight": "fp8_e4m3"},
        "moe": {"num_experts": 4, "num_experts_per_tok": 2}});
    fs::write(folder.path().join("params.json"), params.to_string()).unwrap();
    for model in [load(folder.path()), load(&folder.path().join("params.json"))] {
        assert_eq!(summary(&model, Parallel::SINGLE, Vllm), "qkv 1536x512*4, o 512x512*4, moe 4/2 768x512*4");
        assert_eq!(crate::expert_formats(&model), "fp8_w8a8*4");
    }
}
