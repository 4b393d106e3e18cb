"""vLLM's block-FP8 linear layers and its experts. All but 4-bit ones are hooked once their weights are laid out."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.model_loader import base_loader

from . import fused, packed
from .choices import Choices
from .linear import Linear
from .offer import Function, Gate, Left, Offer, holders
from .vllm_experts import VllmExperts, VllmPacked

VARIES = "a choice by batch size would not be batch invariant"


class VllmLinear(Linear):
    """The hook is below the engine's own quantiser, where it has one, so its fusions with that stay."""

    def __init__(self, module: Any, kernel: Any) -> None:
        super().__init__(module, kernel.config.out_dtype, type(kernel).__name__, kernel.apply_input_quant)
        self.hooked = kernel, "apply_block_scaled_mm"

    def hook(self, engine: Function, gate: Gate) -> Function:
        call = self.chooser(lambda x, weight, scales, x_scales: engine(A=x, B=weight, As=x_scales, Bs=scales), gate)

        def apply_block_scaled_mm(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
            return call(A, B, Bs, As)

        return apply_block_scaled_mm


def is_runner(module: Any) -> bool:
    return hasattr(module, "router") and hasattr(module, "routed_experts")


def offers(module: Any, config: Any) -> Iterator[Offer]:
    layer = module.routed_experts if is_runner(module) else module
    chosen = [value for holder in holders(layer) for value in vars(holder).values()]
    linears = [each for each in chosen if hasattr(type(each), "apply_block_scaled_mm")]
    experts = [each for each in chosen if hasattr(type(each), "fused_experts") and is_runner(module)]
    if (linears or experts) and envs.VLLM_BATCH_INVARIANT:
        raise Left(VARIES)
    if linears and not isinstance(config.additional_config, dict):
        raise Left("the compile cache cannot be told of the change")
    yield from (VllmLinear(module, kernel) for kernel in linears[:1])
    yield from (VllmExperts(module, kernel, config) for kernel in experts[:1])
    yield from fused.offers(module, lambda child: offers(child, config))


def packed_offers(runner: Any, config: Any) -> Iterator[Offer]:
    if envs.VLLM_BATCH_INVARIANT:
        raise Left(VARIES)
    yield VllmPacked(runner, config)


def start() -> None:
    loader = base_loader.BaseModelLoader
    load_model, process_weights = loader.load_model, base_loader.process_weights_after_loading

    @functools.wraps(load_model)
    def load_and_hook(self: Any, vllm_config: Any, *more: Any, **rest: Any) -> Any:
        choices = Choices("vllm")

        def repack_and_process(model: Any, *more: Any, **rest: Any) -> Any:
            runners = filter(is_runner, model.modules())
            layers = [each for each in runners if packed.values_of(each.routed_experts) is not None]
            choices.consider(layers, functools.partial(packed_offers, config=vllm_config))
            return process_weights(model, *more, **rest)

        base_loader.process_weights_after_loading = repack_and_process
        try:
            model = load_model(self, vllm_config, *more, **rest)
        finally:
            base_loader.process_weights_after_loading = process_weights
        taken = choices.follow(model.modules(), functools.partial(offers, config=vllm_config))
        if taken and isinstance(vllm_config.additional_config, dict):
            # It enters the key of the compile cache, which knows nothing of plugins.
            vllm_config.additional_config.setdefault("tiletune", []).extend(taken)
        return model

    loader.load_model = load_and_hook
