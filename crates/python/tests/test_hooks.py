"""What the plugins hook and read is in each engine's releases, by their source. The CLI's tests hold their imports."""

import ast
import os
from pathlib import Path

import pytest

MOE, LINEAR = "model_executor/layers/fused_moe", "model_executor/kernels/linear/scaled_mm"
BLOCK = f"{LINEAR}/BlockScaledMMLinearKernel.py Fp8BlockScaledMMLinearKernel"
RUNNER, MOT = "srt/layers/moe/moe_runner", "diffusion/models/bagel/mot"
PRODUCT = "(self, x, text_idx, vae_idx, bias_t, bias_v)"

# A file and a definition in it. Then the first parameters of a function, the attributes of a class, or `in` and a part
# of its code.
HOOKS = {
    "vllm-0.26.0 vllm-0.30.0 vllm-0.35.0": [
        "model_executor/model_loader/base_loader.py BaseModelLoader.load_model (self, vllm_config)",
        "config/kernel.py IrOpPriorityConfig.set_default (self)",
        "config/kernel.py KernelConfig ir_op_priority",
        f"{BLOCK} apply_input_quant",
        f"{BLOCK}.apply_block_scaled_mm (self, A, B, As, Bs)",
        f"{BLOCK}.apply_weights in self.apply_block_scaled_mm(A=q_input, B=weight, As=input_scale, Bs=weight_scale)",
        f"{LINEAR}/ScaledMMLinearKernel.py FP8ScaledMMLinearLayerConfig out_dtype",
        f"{MOE}/modular_kernel.py FusedMoEKernel fused_experts prepare_finalize moe_config",
        f"{MOE}/modular_kernel.py FusedMoEKernel.apply (self, hidden_states, w1, w2, topk_weights, topk_ids)",
        f"{MOE}/modular_kernel.py FusedMoEExperts quant_config",
        f"{MOE}/prepare_finalize/no_dp_ep.py MoEPrepareAndFinalizeNoDPEPModular prepare",
        f"{MOE}/experts/triton_moe.py TritonExperts apply",
        f"{MOE}/routed_experts.py RoutedExperts expert_map global_num_experts activation apply_router_weight_on_input",
        f"{MOE}/routed_experts.py RoutedExperts.forward_modular (self, x, topk_weights, topk_ids)",
        f"{MOE}/config.py FusedMoEConfig in_dtype experts_per_token swiglu_limit swiglu_alpha swiglu_beta",
        f"{MOE}/config.py FusedMoEQuantConfig w1_scale w2_scale is_quantized use_fp8_w8a8 w1_bias w2_bias w1_zp w2_zp",
        f"{MOE}/config.py FusedMoEQuantConfig gemm1_clamp_limit",
        f"{MOE}/config.py FusedMoEConfig has_bias hidden_dim_unpadded intermediate_size_per_partition_unpadded",
        f"{MOE}/config.py FusedMoEParallelConfig dp_size use_all2all_kernels enable_eplb",
        f"{MOE}/routed_experts.py RoutedExperts scoring_func routed_scaling_factor _ensure_moe_quant_config_init",
        f"{MOE}/routed_experts.py RoutedExperts.forward_monolithic (self, x, router_logits)",
        f"{MOE}/routed_experts.py RoutedExperts in self.quant_method.apply(layer=self, x=x, topk_weights=topk_weights,",
        f"{MOE}/fused_moe_method_base.py FusedMoEMethodBase supports_internal_mk is_monolithic moe_quant_config",
        f"{MOE}/runner/moe_runner.py MoERunner router routed_experts _shared_experts",
        f"{MOE}/runner/moe_runner.py MoERunner._apply_quant_method (self, hidden_states, router_logits)",
        f"{MOE}/runner/moe_runner.py MoERunner in shared_output, hidden_states = self._apply_quant_method(",
        f"{MOE}/router/fused_topk_router.py FusedTopKRouter renormalize scoring_func",
        f"{MOE}/router/base_router.py BaseRouter capture_fn",
        f"{MOE}/router/fused_moe_router.py FusedMoERouter _routing_replay_out eplb_state",
        "forward_context.py ForwardContext is_padding",
        f"{MOE}/runner/moe_runner.py MoERunner._maybe_pad_hidden_states (self, shared_experts_input, hidden_states)",
        f"{MOE}/runner/moe_runner.py MoERunner in self._quant_method.skip_forward_padding",
        f"{MOE}/runner/moe_runner.py MoERunner in hidden_dim_unpadded if self._quant_method.has_unpadded_output",
        f"{MOE}/router/fused_moe_router.py FusedMoERouter.select_experts (self, hidden_states, router_logits)",
        "model_executor/model_loader/base_loader.py BaseModelLoader.load_model in process_weights_after_loading(model,",
        "model_executor/layers/layernorm.py RMSNorm has_weight variance_epsilon variance_size_override",
        "model_executor/layers/layernorm.py RMSNorm.forward_native (self, x, residual)",
        "model_executor/models/llama.py LlamaMLP gate_up_proj act_fn down_proj",
        "model_executor/models/qwen3.py Qwen3DecoderLayer input_layernorm post_attention_layernorm self_attn mlp",
        f"{MOE}/unquantized_fused_moe_method.py UnquantizedFusedMoEMethod in expert_map=layer.expert_map",
        "model_executor/layers/quantization/fp8.py Fp8MoEMethod.apply in self.moe_kernel.apply(x, layer.w13_weight,",
        "v1/worker/workspace.py WorkspaceManager get_simultaneous",
        "config/vllm.py VllmConfig additional_config lora_config scheduler_config",
        "config/vllm.py VllmConfig in if self.additional_config:",
    ],
    "sglang-0.5.17 sglang-0.5.20 sglang-1.0.1": [
        "srt/model_executor/model_runner.py ModelRunner model dtype",
        "srt/model_executor/model_runner.py ModelRunner in self.maybe_init_lora_manager()",
        "srt/model_executor/model_runner.py ModelRunner in get_exec().deterministic.enable_deterministic_inference",
        "srt/plugins/hook_registry.py HookRegistry.register (cls, target, hook, hook_type)",
        "srt/layers/quantization/fp8.py Fp8LinearMethod.apply in self.w8a8_block_fp8_linear(input=x, weight=",
        "srt/layers/quantization/fp8_utils.py deepgemm_w8a8_block_fp8_linear_with_fallback"
        " (input, weight, block_size, weight_scale, input_scale, bias)",
        f"{RUNNER}/runner.py MoeRunner runner_backend lora_enabled",
        f"{RUNNER}/runner.py MoeRunner.run in self.fused_func(dispatch_output, quant_info, self.config)",
        f"{RUNNER}/base.py MoeRunnerConfig num_experts top_k inplace routed_scaling_factor",
        f"{RUNNER}/triton.py TritonMoeQuantInfo w13_weight w2_weight w13_scale w2_scale",
        f"{RUNNER}/triton.py TritonMoeQuantInfo b13 b2",
        f"{RUNNER}/base.py MoeRunnerConfig activation is_gated gemm1_alpha gemm1_clamp_limit swiglu_limit",
        "srt/layers/moe/fused_moe_triton/layer.py FusedMoE with_bias moe_runner_config quant_method",
        "srt/layers/moe/fused_moe_triton/layer.py FusedMoE in quant_method.apply(layer=self, dispatch_output=dispatch_",
        "srt/layers/layernorm.py RMSNorm has_weight variance_epsilon variance_size_override fp32_residual",
        "srt/layers/layernorm.py RMSNorm.forward_cuda (self, x, residual)",
        "srt/models/qwen2.py Qwen2MLP gate_up_proj act_fn down_proj",
        "srt/models/qwen3.py Qwen3DecoderLayer input_layernorm post_attention_layernorm self_attn mlp",
        "srt/layers/moe/topk.py StandardTopKOutput topk_weights topk_ids router_logits",
        "srt/layers/moe/topk.py TopK topk_config",
        "srt/layers/moe/topk.py TopK.forward_cuda (self, hidden_states, router_logits)",
        "srt/layers/moe/fused_moe_triton/layer.py FusedMoE moe_ep_size num_fused_shared_experts reduce_results",
        "srt/eplb/expert_distribution.py get_global_expert_distribution_recorder in RecorderNoop()",
        *(
            f"srt/models/{block} in final_hidden_states = self.experts(hidden_states, topk_output)"
            for block in ("qwen3_moe.py Qwen3MoeSparseMoeBlock", "mixtral.py MixtralMoE")
        ),
        "srt/lora/backend/chunked_backend.py ChunkedSgmvLoRABackend max_chunk_size",
        "srt/lora/backend/chunked_backend.py ChunkedSgmvLoRABackend in chunked_sgmv_lora_shrink_forward(x=x,"
        " weights=weights, batch_info=batch_info, num_slices=",
        "srt/lora/backend/chunked_backend.py ChunkedSgmvLoRABackend in chunked_sgmv_lora_expand_forward(x=x,"
        " weights=weights, batch_info=batch_info, slice_offsets=",
        "srt/lora/layers.py QKVParallelLinearWithLoRA A_buffer_qkv B_buffer_qkv output_offset_cpu",
        "srt/lora/layers.py MergedColumnParallelLinearWithLoRA A_buffer B_buffer output_offset_cpu",
        "srt/lora/layers.py RowParallelLinearWithLoRA A_buffer B_buffer output_offset_cpu",
    ],
    "vllm_omni-0.30.0": [
        "diffusion/model_loader/diffusers_loader.py DiffusersPipelineLoader.load_model in return model",
        *(
            f"{MOT}/mot_{kind.lower()}_parallel_linear.py MoT{kind}ParallelLinear{hook}"
            for kind in ("Row", "QKV")
            for hook in (
                " gen_exp",
                "._mot_gemm_dispatch (self, x, text_indices, vae_indices)",
                f"._mot_gemm_unquantized {PRODUCT}",
                f"._mot_gemm_fp8_w8a8 {PRODUCT}",
            )
        ),
    ],
}


def attributes(node):
    targets = [each.target for each in node.body if isinstance(each, ast.AnnAssign)]
    stored = [each for each in ast.walk(node) if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)]
    return (
        {getattr(each, "name", None) for each in node.body} | {each.id for each in targets} | {e.attr for e in stored}
    )


def holds(package, hook):
    file, path, wanted = hook.split(" ", 2)
    node = ast.parse((package / file).read_text("utf-8"))
    for name in path.split("."):
        node = next(each for each in node.body if getattr(each, "name", None) == name)
    if wanted.startswith("("):
        names = wanted.strip("()").split(", ")
        return [argument.arg for argument in node.args.args][: len(names)] == names
    return wanted[3:] in ast.unparse(node) if wanted.startswith("in ") else attributes(node) >= set(wanted.split())


@pytest.mark.parametrize(("release", "hooks"), [(one, hooks) for some, hooks in HOOKS.items() for one in some.split()])
def test_every_hook_is_as_the_plugin_expects(release, hooks):
    package = Path(os.environ["TILETUNE_TEST_ENGINES"], release, release.split("-")[0])
    assert [hook for hook in hooks if not holds(package, hook)] == []
