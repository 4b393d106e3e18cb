"""SGLang's block-FP8 linear layers and its experts. They are hooked once its weights and adapters have their places."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from .. import _kernels
from .._library import Error
from . import lora
from .choices import Choices
from .experts import Experts
from .linear import Linear
from .offer import Function, Gate, Left, Offer, holders

HOOK = "sglang.srt.model_executor.model_runner.ModelRunner.maybe_init_lora_manager"
BLOCK = [_kernels.BLOCK] * 2
# The fields of an expert layer's config that the kernel follows or that do not bear on it. Any other keeps its default.
CONFIG_FIELDS = {
    *("num_experts", "num_local_experts", "hidden_size", "intermediate_size_per_partition", "layer_id", "top_k"),
    *("num_fused_shared_experts", "params_dtype", "routing_method_type", "inplace", "routed_scaling_factor"),
    *("gate_up_interleaved", "layer", "runner_backend"),
}
# Likewise for its weights, where any other is unset.
WEIGHT_FIELDS = {
    *("w13_weight", "w2_weight", "w13_scale", "w2_scale", "a13_scale", "a2_scale"),
    *("use_fp8_w8a8", "per_channel_quant", "block_shape"),
}


class SglangLinear(Linear):
    def __init__(self, module: Any, holder: Any, dtype: torch.dtype) -> None:
        function = holder.w8a8_block_fp8_linear
        super().__init__(module, dtype, getattr(function, "func", function).__name__.split("_w8a8")[0])
        self.hooked = holder, "w8a8_block_fp8_linear"

    def hook(self, engine: Function, gate: Gate) -> Function:
        call = self.chooser(lambda x, weight, scales, _: engine(x, weight, BLOCK, scales), gate)

        def linear(
            input: Tensor,
            weight: Tensor,
            block_size: Any,
            weight_scale: Tensor,
            input_scale: Tensor | None = None,
            bias: Tensor | None = None,
            **rest: Any,
        ) -> Tensor:
            if rest or input_scale is not None or list(block_size) != BLOCK:
                return engine(input, weight, block_size, weight_scale, input_scale=input_scale, bias=bias, **rest)
            output = call(input, weight, weight_scale, None)
            return output if bias is None else output.add_(bias)

        return linear


class SglangExperts(Experts):
    rival = "triton"

    def __init__(self, module: Any, runner: Any, dtype: torch.dtype) -> None:
        config, self.hooked = runner.config, (runner, "fused_func")
        if runner.runner_backend.value != "triton":
            raise Left(f"{runner.runner_backend.value} runs it")
        if runner.fused_func is None or runner.lora_enabled:
            raise Left("its tokens travel between ranks, or its experts have adapters")
        others = [field for field in dataclasses.fields(config) if field.name not in CONFIG_FIELDS]
        if extras := [field.name for field in others if getattr(config, field.name) != field.default]:
            raise Left(f"it sets {', '.join(extras)}")
        scales = getattr(module, "w13_weight_scale_inv", getattr(module, "w13_weight_scale", None))
        super().__init__(module, dtype, scales, config.top_k, config.num_experts)

    def inputs(self, tokens: int, turns: int) -> list[tuple[Any, ...]]:
        # By now the dispatcher has given this rank's experts numbers of their own, and the others -1.
        calls = super().inputs(tokens, turns)
        return [(x, weights, ids.masked_fill(ids >= self.count, -1)) for x, weights, ids in calls]

    def run(self, *inputs: Any) -> Tensor:
        x, weights, ids = inputs
        chosen = StandardTopKOutput(topk_weights=weights, topk_ids=ids, router_logits=None)
        batch = StandardDispatchOutput(hidden_states=x, hidden_states_scale=None, topk_output=chosen)
        return self.module.quant_method.apply(layer=self.module, dispatch_output=batch).hidden_states

    def native(self, batch: Any, stored: Any, config: Any) -> Tensor:
        for name, value in vars(stored).items():
            if value is not None and value is not False and name not in WEIGHT_FIELDS:
                raise Error(f"its weights come with {name}")
        weights, ids, _ = batch.topk_output
        if ids.shape[1] != self.top_k:
            raise Error(f"its tokens take {ids.shape[1]} experts, and not {self.top_k}")
        return _kernels.experts(
            *(batch.hidden_states, ids.int(), weights),
            *(stored.w13_weight, stored.w2_weight, stored.w13_scale, stored.w2_scale),
            all_experts=self.all_experts,
            factor=1.0 if config.routed_scaling_factor is None else config.routed_scaling_factor,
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
            return engine(batch, stored, config)

        return fused


def offers(module: Any, dtype: torch.dtype) -> Iterator[Offer]:
    found: list[Offer] = list(lora.offers(module))
    # A layer with adapters may pass on the attributes of the one that it wraps.
    for holder in [] if hasattr(module, "base_layer") else holders(module):
        weight = getattr(module, "weight", None)
        has_blocks = hasattr(module, "weight_scale_inv") or getattr(holder, "weight_block_size", None)
        if vars(holder).get("w8a8_block_fp8_linear") and weight is not None and has_blocks:
            found.append(SglangLinear(module, holder, dtype))
        elif hasattr(vars(holder).get("runner"), "fused_func") and hasattr(module, "w13_weight"):
            found.append(SglangExperts(module, holder.runner, dtype))
    if found and get_exec().deterministic.enable_deterministic_inference:
        raise Left("a choice by batch size would not be batch invariant")
    yield from found


def follow_choices(_: object, runner: Any) -> None:
    Choices("sglang").follow(runner.model.modules(), functools.partial(offers, dtype=runner.dtype))


def start() -> None:
    HookRegistry.register(HOOK, follow_choices, HookType.AFTER)
