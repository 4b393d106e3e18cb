//! The built-in models.

use serde_json::{Map, Value, json};

use crate::config::fields::*;

pub(super) struct Preset {
    pub(super) name: &'static str,
    /// The published models that have exactly these sizes.
    pub(super) hub_ids: &'static [&'static str],
    /// Layers, hidden size, heads and KV heads.
    trunk: [u32; 4],
    sizes: &'static [(Field, u32)],
    /// The engines' class for the model.
    class: &'static str,
    is_block_fp8: bool,
}

const QWEN3_30B: &[(Field, u32)] = &[(HEAD_DIM, 128), (EXPERTS, 128), (TOP_K, 8), (EXPERT_WIDTH, 768)];

pub(super) const PRESETS: &[Preset] = &[
    Preset {
        name: "Mixtral-8x7B",
        hub_ids: &["mistralai/Mixtral-8x7B-v0.1", "mistralai/Mixtral-8x7B-Instruct-v0.1"],
        trunk: [32, 4096, 32, 8],
        sizes: &[(EXPERTS, 8), (TOP_K, 2), (INTERMEDIATE, 14336)],
        class: "Mixtral",
        is_block_fp8: false,
    },
    Preset {
        name: "DeepSeek-V3",
        hub_ids: &["deepseek-ai/DeepSeek-V3", "deepseek-ai/DeepSeek-R1"],
        trunk: [61, 7168, 128, 128],
        sizes: &[
            (Q_RANK, 1536),
            (KV_RANK, 512),
            (NOPE_DIM, 128),
            (ROPE_DIM, 64),
            (VALUE_DIM, 128),
            (FIRST_MOE_LAYER, 3),
            (INTERMEDIATE, 18432),
            (EXPERTS, 256),
            (TOP_K, 8),
            (EXPERT_WIDTH, 2048),
            (SHARED_EXPERTS, 1),
        ],
        class: "DeepseekV3",
        is_block_fp8: true,
    },
    Preset {
        name: "BAGEL-7B-MoT",
        hub_ids: &["ByteDance-Seed/BAGEL-7B-MoT"],
        trunk: [28, 3584, 28, 4],
        sizes: &[(INTERMEDIATE, 18944)],
        class: "Bagel",
        is_block_fp8: false,
    },
    Preset {
        name: "Qwen3-0.6B",
        hub_ids: &["Qwen/Qwen3-0.6B", "Qwen/Qwen3-Embedding-0.6B"],
        trunk: [28, 1024, 16, 8],
        sizes: &[(HEAD_DIM, 128), (INTERMEDIATE, 3072)],
        class: "Qwen3",
        is_block_fp8: false,
    },
    Preset {
        name: "Qwen3-30B-A3B",
        hub_ids: &["Qwen/Qwen3-30B-A3B"],
        trunk: [48, 2048, 32, 4],
        sizes: QWEN3_30B,
        class: "Qwen3Moe",
        is_block_fp8: false,
    },
    Preset {
        name: "Qwen3-30B-A3B-FP8",
        hub_ids: &["Qwen/Qwen3-30B-A3B-FP8"],
        trunk: [48, 2048, 32, 4],
        sizes: QWEN3_30B,
        class: "Qwen3Moe",
        is_block_fp8: true,
    },
    Preset {
        name: "Llama-3.1-8B",
        hub_ids: &["meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-8B-Instruct"],
        trunk: [32, 4096, 32, 8],
        sizes: &[(INTERMEDIATE, 14336)],
        class: "Llama",
        is_block_fp8: false,
    },
];

impl Preset {
    /// Whether `name` is the preset's own, or that of one of its published models without the owner.
    pub(super) fn is_called(&self, name: &str) -> bool {
        let published = self.hub_ids.iter().filter_map(|id| id.rsplit('/').next());
        published.chain([self.name]).any(|known| known.eq_ignore_ascii_case(name))
    }

    pub(super) fn config(&self) -> Map<String, Value> {
        let sizes = [LAYERS, HIDDEN, HEADS, KV_HEADS].into_iter().zip(self.trunk).chain(self.sizes.iter().copied());
        let block_fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
        sizes
            .map(|(field, size)| (field, size.into()))
            .chain([(ARCHITECTURES, json!([self.class]))])
            .chain(self.is_block_fp8.then_some((QUANTIZATION, block_fp8)))
            .map(|(field, value)| (field.name().to_owned(), value))
            .collect()
    }
}
