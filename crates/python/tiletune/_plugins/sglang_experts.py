"""SGLang's experts: in 16 bits or FP8 on its own weights, and in 4 bits on weights that replace them."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from torch import Tensor

from .. import _experts
from .._library import Error
from . import sglang_routing
from .experts import Experts, Routed, Shape, in_place
from .offer import Function, Gate, Left, holders
from .packed import Packed

# The fields of an expert layer's config that the kernel follows or that do not bear on it. Any other keeps its default.
CONFIG_FIELDS = {
    *("num_experts", "num_local_experts", "hidden_size", "intermediate_size_per_partition", "layer_id", "top_k"),
    *("num_fused_shared_experts", "params_dtype", "routing_method_type", "inplace", "routed_scaling_factor"),
    *("gate_up_interleaved", "layer", "runner_backend"),
    *("activation", "is_gated", "gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit"),
}
# Likewise for its weights, where any other is unset.
WEIGHT_FIELDS = {
    *("w13_weight", "w2_weight", "w13_scale", "w2_scale", "a13_scale", "a2_scale", "b13", "b2"),
    *("use_fp8_w8a8", "per_channel_quant", "block_shape"),
}
ACTIVATIONS = {("silu", True): "silu", ("gelu", True): "gelu", ("relu2", False): "relu2"}


def shape_of(config: Any, dtype: torch.dtype) -> Shape:
    others = [field for field in dataclasses.fields(config) if field.name not in CONFIG_FIELDS]
    if extras := [field.name for field in others if getattr(config, field.name) != field.default]:
        raise Left(f"it sets {', '.join(extras)}")
    activation = ACTIVATIONS.get((config.activation, config.is_gated))
    shape = Shape(dtype, config.top_k, config.num_experts, "clamped_swiglu")
    if activation == "silu" and config.gemm1_alpha is not None:
        clamp = float(config.gemm1_clamp_limit), float(config.gemm1_alpha), 1.0
        return shape._replace(clamp=clamp, interleaved=config.gate_up_interleaved)
    # A limit with no alpha clamps after the SiLU.
    if activation is None or config.gemm1_clamp_limit is not None:
        raise Left(f"it has {config.activation}" + " with a clamp" * (activation is not None))
    if activation == "silu" and config.swiglu_limit is not None:
        return shape._replace(clamp=(float(config.swiglu_limit), 1.0, 0.0))
    return shape._replace(activation=activation)


def runner_of(module: Any) -> Any:
    """The runner of a layer's quantisation method or its scheme, or of the kernel that they hold."""
    near = [each for holder in holders(module) for each in (holder, getattr(holder, "kernel", None))]
    runners = (getattr(each, "runner", None) for each in near)
    return next((runner for runner in runners if hasattr(runner, "fused_func")), None)


def factor_of(config: Any) -> float:
    return 1.0 if config.routed_scaling_factor is None else float(config.routed_scaling_factor)


class Dispatched(Experts):
    """A layer as its dispatcher calls it. By then this rank's experts have numbers of their own, and the others -1."""

    def inputs(self, tokens: int, turns: int) -> list[tuple[Any, ...]]:
        calls = super().inputs(tokens, turns)
        return [(x, weights, ids.masked_fill(ids >= self.count, -1)) for x, weights, ids in calls]

    def run(self, *inputs: Any) -> Tensor:
        x, weights, ids = inputs
        # Marlin takes the number of tokens from the logits.
        chosen = StandardTopKOutput(topk_weights=weights, topk_ids=ids, router_logits=weights)
        batch = StandardDispatchOutput(hidden_states=x, hidden_states_scale=None, topk_output=chosen)
        return self.module.quant_method.apply(layer=self.module, dispatch_output=batch).hidden_states


class SglangExperts(Dispatched):
    rival = "triton"

    def __init__(self, module: Any, runner: Any, dtype: torch.dtype, router: Any) -> None:
        self.hooked, self.router = (runner, "fused_func"), router
        if runner.runner_backend.value != "triton":
            raise Left(f"{runner.runner_backend.value} runs it")
        if runner.fused_func is None or runner.lora_enabled:
            raise Left("its tokens travel between ranks, or its experts have adapters")
        shape = shape_of(runner.config, dtype)
        scales = getattr(module, "w13_weight_scale_inv", getattr(module, "w13_weight_scale", None))
        super().__init__(module, shape, *in_place(module, shape, scales), hasattr(module, "w13_weight_bias"))

    def routed(self) -> list[Routed]:
        is_taken = self.router is not None and sglang_routing.is_plain(self.router, self.module)
        return [sglang_routing.SglangRouted(self.router, self)] if is_taken else []

    def native(self, batch: Any, stored: Any, config: Any) -> Tensor:
        for name, value in vars(stored).items():
            if value is not None and value is not False and name not in WEIGHT_FIELDS:
                raise Error(f"its weights come with {name}")
        (weights, ids, logits), shape = batch.topk_output, self.shape
        if ids is not None and ids.shape[1] != shape.top_k:
            raise Error(f"its tokens take {ids.shape[1]} experts, and not {shape.top_k}")
        return _experts.experts(
            batch.hidden_states,
            _experts.Logits(logits, shape.top_k) if ids is None else ids.int(),
            weights,
            *(stored.w13_weight, stored.w2_weight, stored.w13_scale, stored.w2_scale),
            all_experts=shape.all_experts,
            factor=factor_of(config),
            gate_up_bias=stored.b13,
            down_bias=stored.b2,
            activation=shape.activation,
            clamp=shape.clamp,
            in_place=config.inplace,
        )

    def hook(self, engine: Function, gate: Gate) -> Function:
        def fused(batch: Any, stored: Any, config: Any) -> Any:
            is_known = not torch.compiler.is_compiling() and getattr(batch, "hidden_states_pre_quant", None) is None
            if is_known and gate.takes(batch.hidden_states.shape[0]):
                try:
                    return StandardCombineInput(hidden_states=self.native(batch, stored, config))
                except Error as error:
                    gate.refused(error)
            if batch.topk_output.topk_ids is None:
                batch = batch._replace(topk_output=batch.topk_output.topk_weights())
            return engine(batch, stored, config)

        return fused


class SglangPacked(Dispatched, Packed):
    def __init__(self, module: Any) -> None:
        runner, config = runner_of(module), module.moe_runner_config
        self.rival, self.hooked = (
            runner.runner_backend.value if runner else "its own kernel",
            (module.quant_method, "apply"),
        )
        # For the others, the model's router gives its choices in other forms.
        if self.rival not in ("marlin", "triton"):
            raise Left(f"{self.rival} runs it")
        if not get_moe_a2a_backend().is_none() or runner.lora_enabled:
            raise Left("its tokens travel between ranks, or its experts have adapters")
        if config.hidden_size != getattr(module, "hidden_size_unpadded", config.hidden_size):
            raise Left("its input is padded")
        sizes = config.intermediate_size_per_partition, config.hidden_size
        super().__init__(module, shape_of(config, config.params_dtype), *sizes, module.with_bias)

    def native(self, layer: Any, dispatch_output: Any) -> Any:
        x, (weights, ids, _) = dispatch_output.hidden_states, dispatch_output.topk_output
        routing = ids.int().contiguous(), weights.float().contiguous()
        factor = factor_of(layer.moe_runner_config)
        return StandardCombineInput(
            hidden_states=_experts.experts(x.contiguous(), *routing, **self.weights, factor=factor)
        )

    def hook(self, engine: Function, gate: Gate) -> Function:
        return lambda layer, dispatch_output: (self.native if gate.spans else engine)(layer, dispatch_output)

    def replace_method(self) -> None:
        method = self.module.quant_method
        method.apply, method.process_weights_after_loading = self.native, lambda *_: None
