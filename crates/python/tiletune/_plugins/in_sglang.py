"""SGLang's block-FP8 linear layers and its experts. All but 4-bit ones are hooked once the model is loaded."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from .. import _kernels
from . import fused, lora, packed, sglang_routing
from .choices import Choices
from .linear import Linear
from .offer import Function, Gate, Left, Offer, holders
from .sglang_experts import SglangExperts, SglangPacked

LOADED = "sglang.srt.model_executor.model_runner.ModelRunner.maybe_init_lora_manager"
EXPERTS_MADE = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__"
BLOCK = [_kernels.BLOCK] * 2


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


def require_any_batch() -> None:
    if get_exec().deterministic.enable_deterministic_inference:
        raise Left("a choice by batch size would not be batch invariant")


def offers(module: Any, dtype: torch.dtype, router: Any = None) -> Iterator[Offer]:
    found: list[Offer] = list(lora.offers(module))
    # A layer with adapters may pass on the attributes of the one that it wraps.
    for holder in [] if hasattr(module, "base_layer") else holders(module):
        weight = getattr(module, "weight", None)
        has_blocks = hasattr(module, "weight_scale_inv") or getattr(holder, "weight_block_size", None)
        if vars(holder).get("w8a8_block_fp8_linear") and weight is not None and has_blocks:
            found.append(SglangLinear(module, holder, dtype))
        elif hasattr(vars(holder).get("runner"), "fused_func") and hasattr(module, "w13_weight"):
            found.append(SglangExperts(module, holder.runner, dtype, router))
    if found:
        require_any_batch()
    yield from found
    yield from fused.offers(module, lambda child: offers(child, dtype))


def packed_offers(module: Any) -> Iterator[Offer]:
    require_any_batch()
    yield SglangPacked(module)


@functools.cache
def choices() -> Choices:
    """Those of the model that is being loaded."""
    return Choices("sglang")


def await_weights(_: object, module: Any, *__: Any, **___: Any) -> None:
    """Steps in once a 4-bit layer's weights are loaded, before the engine repacks them."""
    method = module.quant_method

    def repack_or_process(layer: Any) -> None:
        del method.process_weights_after_loading
        choices().consider([layer], packed_offers)
        method.process_weights_after_loading(layer)

    if packed.values_of(module) is not None:
        method.process_weights_after_loading = repack_or_process


def follow_choices(_: object, runner: Any) -> None:
    routers = sglang_routing.routers_of(runner.model.modules())
    choices().follow(runner.model.modules(), lambda module: offers(module, runner.dtype, routers.get(module)))
    choices.cache_clear()


def start() -> None:
    HookRegistry.register(EXPERTS_MADE, await_weights, HookType.AFTER)
    HookRegistry.register(LOADED, follow_choices, HookType.AFTER)
