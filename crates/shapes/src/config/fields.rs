//! Each fact about a model, with the spellings that configs use for it.

/// One fact. The first spelling that a config has is the one taken, and a dot reaches into a nested object.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Field {
    pub(crate) spellings: &'static [&'static str],
    flag: &'static [&'static str],
}

impl Field {
    pub(crate) fn name(self) -> &'static str {
        self.spellings[0]
    }

    /// How to supply the field on the command line.
    pub(crate) fn flag(self) -> String {
        self.flag.first().map_or_else(|| format!("--set {}=VALUE", self.name()), |&flag| flag.to_owned())
    }
}

macro_rules! fields {
    ($($name:ident $(($flag:literal))? = $($spelling:literal)|+;)+) => {
        $(pub(crate) const $name: Field = Field { spellings: &[$($spelling),+], flag: &[$($flag)?] };)+
        pub(crate) const ALL: &[Field] = &[$($name),+];
    };
}

fields! {
    // The whole model.
    MODEL_TYPE = "model_type";
    ARCHITECTURES = "architectures";
    DTYPE = "torch_dtype" | "dtype" | "params_dtype";
    QUANTIZATION = "quantization_config" | "compression_config" | "quantization";
    HIDDEN("--hidden-size") = "hidden_size" | "d_model" | "n_embd" | "n_embed" | "model_dim" | "dim";
    LAYERS("--num-layers") = "num_hidden_layers" | "num_layers" | "n_layer" | "n_layers" | "num_transformer_layers";
    LAYER_CLASS = "layer_module";
    BLOCK_CONFIGS = "block_configs";

    // Attention.
    HEADS("--num-heads") = "num_attention_heads" | "n_head" | "n_heads" | "num_heads" | "num_query_heads";
    KV_HEADS("--num-kv-heads") = "num_key_value_heads" | "num_kv_heads" | "n_head_kv" | "n_kv_heads"
        | "multi_query_group_num" | "num_attention_groups" | "num_query_groups" | "attn_config.kv_n_heads";
    HEAD_DIM("--head-dim") = "head_dim" | "attention_head_dim" | "kv_channels" | "hidden_size_per_head" | "head_size";
    VALUE_DIM = "v_head_dim";
    MULTI_QUERY = "multi_query";
    GROUPED_FALCON = "new_decoder_architecture";
    GROUPED_CHATGLM = "multi_query_attention";
    ATTENTION_TYPE = "attn_config.attn_type";
    OUTPUT_GATE = "attn_output_gate" | "use_gated_attention";
    SLIDING_HEADS = "swa_num_attention_heads" | "attention_other_setting.num_attention_heads";
    SLIDING_KV_HEADS = "swa_num_key_value_heads" | "attention_other_setting.num_attention_groups";
    SLIDING_HEAD_DIM = "swa_head_dim" | "attention_other_setting.head_dim";
    SLIDING_VALUE_DIM = "swa_v_head_dim";
    SLIDING_PATTERN = "hybrid_layer_pattern";
    GLOBAL_KV_HEADS = "num_global_key_value_heads";
    GLOBAL_HEAD_DIM = "global_head_dim";

    // Low-rank attention.
    USE_MLA = "use_mla";
    KV_RANK = "kv_lora_rank";
    Q_RANK = "q_lora_rank";
    O_RANK = "o_lora_rank";
    O_GROUPS = "o_groups";
    NOPE_DIM = "qk_nope_head_dim";
    ROPE_DIM = "qk_rope_head_dim";
    SHARED_Q_RANK = "share_q_dim";
    INDEX_HEADS = "index_n_heads" | "dsa.index_n_heads";
    INDEX_DIM = "index_head_dim" | "dsa.index_head_dim";
    INDEX_INTERLEAVED = "indexer_rope_interleave";
    INDEX_FUSED_ROPE = "index_fused_neox_rope";
    INDEX_KEY_PLAIN = "index_wk_unquantized";
    COMPRESS_RATIO = "compress_ratios";

    // Dense MLPs.
    INTERMEDIATE("--intermediate-size") = "intermediate_size" | "ffn_hidden_size" | "n_inner" | "ffn_dim" | "d_ff"
        | "ffn_config.ffn_hidden_size" | "feedforward_dim" | "block_ff_dim" | "hidden_dim";
    DENSE_WIDTH = "intermediate_size_mlp" | "dense_intermediate_size" | "prefix_dense_intermediate_size";
    MLP_RATIO = "mlp_ratio" | "expansion_ratio";
    ADJUST_WIDTH = "block_auto_adjust_ff_dim";
    ADJUST_MULTIPLIER = "block_ffn_dim_multiplier";
    ADJUST_MULTIPLE = "block_multiple_of";
    ACTIVATION = "mlp_hidden_act" | "hidden_act" | "hidden_activation" | "activation_function" | "activation"
        | "ffn_config.ffn_act_fn.name";
    RMS_NORM = "rms_norm_eps";

    // Experts.
    USE_MOE = "use_moe" | "enable_moe_block";
    EXPERTS("--num-experts") = "num_experts" | "n_routed_experts" | "num_local_experts" | "moe_num_experts"
        | "num_routed_experts" | "n_experts" | "moe_num_primary_experts" | "ffn_config.moe_num_experts"
        | "moe.num_experts";
    TOP_K("--top-k") = "num_experts_per_tok" | "num_experts_per_token" | "experts_per_token" | "moe_topk" | "moe_top_k"
        | "moe_k" | "top_k_experts" | "num_selected_experts" | "n_activated_experts" | "moe_router_topk"
        | "moe_num_active_primary_experts" | "ffn_config.moe_top_k" | "moe.num_experts_per_tok";
    EXPERT_WIDTH("--moe-intermediate-size") = "moe_intermediate_size" | "expert_intermediate_size"
        | "expert_ffn_hidden_size" | "moe_ffn_hidden_size" | "expert_hidden_dim" | "moe_inter_dim"
        | "moe_expert_inner_dim" | "moe.expert_hidden_dim";
    LATENT = "moe_latent_size" | "routed_expert_hidden_size" | "moe_hidden_size";
    LEAST_EXPERT_WIDTH = "min_moe_intermediate_per_partition";
    CLAMP = "swiglu_limit" | "swiglu_limits" | "moe_swiglu_limit" | "expert_swiglu_limit_list"
        | "activation_clamp_value";
    SHARED_CLAMP = "share_expert_swiglu_limit_list";
    RENORMALIZE = "norm_topk_prob" | "norm_expert_weight" | "route_norm" | "moe_renormalize"
        | "ffn_config.moe_normalize_expert_weights";
    SHARED_EXPERTS = "n_shared_experts" | "num_shared_experts" | "num_shared_expert" | "moe_num_shared_experts"
        | "moe.num_shared_experts";
    SHARED_TOTAL_WIDTH = "shared_expert_intermediate_size" | "shared_intermediate_size" | "share_expert_dim"
        | "share_expert_dims";
    SHARED_WIDTH = "moe_shared_expert_intermediate_size";
    MIXED_MLP = "use_mixed_mlp_moe";
    MLP_BESIDE_EXPERTS = "residual_moe" | "enable_moe_block";
    RESIDUAL_MLP = "use_residual";
    EXPERT_DTYPE = "expert_dtype";

    // Which layers have experts.
    MLP_TYPES = "mlp_layer_types" | "is_moe_layer" | "moe_layer_layout";
    MOE_LAYERS = "moe_layers" | "moe_layers_enum";
    DENSE_LAYERS = "mlp_only_layers";
    FIRST_MOE_LAYER = "first_k_dense_replace" | "num_dense_layers" | "n_dense_layers" | "moe_layer_start_index"
        | "moe_layer_num_skipped" | "dense_mlp_idx" | "moe.first_k_dense_replace";
    LAST_MOE_LAYER = "moe_layer_end_index";
    MOE_STEP = "decoder_sparse_step" | "interleave_moe_layer_step" | "moe_layer_interval" | "moe_layer_frequency";
    MOE_PERIOD = "moe_layer_freq" | "expert_layer_period" | "moe.route_every_n";
    MOE_OFFSET = "expert_layer_offset";

    // Which layers have attention, in hybrids.
    BLOCK_PATTERN = "hybrid_override_pattern";
    LAYER_TYPES = "layer_types" | "layers_block_type";
    ATTENTION_FLAGS = "attn_type_list";
    ATTENTION_LAYERS = "attn_layer_indices" | "full_attn_idxs";
    ATTENTION_LAYERS_FROM_ONE = "linear_attn_config.full_attn_layers";
    ATTENTION_STEP = "full_attention_interval" | "layer_group_size";
    ATTENTION_PERIOD = "attn_layer_period";
    ATTENTION_OFFSET = "attn_layer_offset";

    // What hybrids have in place of attention.
    GDN_KEY_HEADS = "linear_num_key_heads";
    GDN_KEY_DIM = "linear_key_head_dim";
    GDN_VALUE_HEADS = "linear_num_value_heads";
    GDN_VALUE_DIM = "linear_value_head_dim";
    KDA_HEADS = "linear_attn_config.num_heads" | "linear_num_heads";
    KDA_HEAD_DIM = "linear_attn_config.head_dim" | "linear_head_dim";
    MAMBA_STATE = "ssm_state_size" | "mamba_d_state" | "mamba_state_dim" | "state_size";
    MAMBA_HEADS = "mamba_num_heads" | "mamba_n_heads" | "n_mamba_heads" | "num_heads";
    MAMBA_HEAD_DIM = "mamba_head_dim" | "mamba_d_head" | "mamba_headdim";
    MAMBA_GROUPS = "mamba_n_groups" | "mamba_num_groups" | "mamba_ngroups" | "n_groups";
    MAMBA_WIDTH = "mamba_d_ssm";
    MAMBA_EXPAND = "mamba_expand" | "expand";
    CONV_LENGTH = "conv_L_cache";

    // Facts that no config states, under names of our own.
    SECTION = "language_section";
    GATED = "gated_mlp";
    WIDTH_COUNTS_GATE = "intermediate_size_counts_gate";
    BLOCKS_PER_LAYER = "dense_blocks_per_layer";
    MAMBA_ONLY = "mamba_only";
    KDA = "fused_delta_attention";
    EXPERT_BIAS = "experts_have_bias";
    EXPERT_ACTIVATION = "expert_activation";
    EXPERT_COUNTS_GATE = "expert_size_counts_gate";
    FUSE_SHARED = "fuse_shared_experts";
    MOT = "mixture_of_transformers";
}
