"""vLLM's block-FP8 linear layers and its experts. They are hooked once the engine has laid its weights out."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.worker.workspace import current_workspace_manager

from .. import _kernels
from .._library import Error
from .choices import Choices
from .experts import Experts
from .linear import Linear
from .offer import Function, Gate, Left, Offer, holders

# What would make an expert layer compute more than silu(gate) * up.
QUANT_EXTRAS = ("w1_bias", "w2_bias", "w1_zp", "w2_zp", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")
LAYER_EXTRAS = ("swiglu_limit", "swiglu_alpha", "swiglu_beta")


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


def borrow(size: int) -> Tensor:
    """The workspace that the engine's own experts use."""
    return current_workspace_manager().get_simultaneous(((size,), torch.uint8))[0]


class VllmExperts(Experts):
    def __init__(self, module: Any, kernel: Any, config: Any) -> None:
        self.kernel, self.config, self.hooked = kernel, config, (kernel, "apply")
        self.rival, moe, quant = (
            type(kernel.fused_experts).__name__,
            kernel.moe_config,
            kernel.fused_experts.quant_config,
        )
        if config.lora_config is not None:
            raise Left("its experts may have adapters")
        if "NoDPEP" not in type(kernel.prepare_finalize).__name__:
            raise Left("its tokens travel between ranks")
        if not self.rival.startswith(("Triton", "DeepGemm")):
            raise Left(f"{self.rival} keeps the weights in an order of its own")
        extras = [name for name in QUANT_EXTRAS if getattr(quant, name) is not None]
        extras += [name for name in LAYER_EXTRAS if getattr(moe, name) is not None]
        extras += ["its router's weights on the input"] * module.apply_router_weight_on_input
        extras += [module.activation.value] * (module.activation.value != "silu")
        if extras or (quant.is_quantized and not quant.use_fp8_w8a8) or not hasattr(module, "w13_weight"):
            raise Left(f"it has {', '.join(extras) or 'another quantisation'}")
        super().__init__(module, moe.in_dtype, quant.w1_scale, moe.experts_per_token, module.global_num_experts)
        self.expert_map = module.expert_map
        places = list(range(self.count)) if self.expert_map is None else self.expert_map.tolist()
        self.first = places.index(0)
        if places[self.first : self.first + self.count] != list(range(self.count)):
            raise Left("this rank's experts are not neighbours")

    def run(self, *inputs: Any) -> Tensor:
        with set_forward_context(None, self.config):
            return self.module.forward_modular(*inputs)

    def difference(self, sizes: Any) -> float:
        """The largest step is tried too. That grows the workspace for both kernels, before vLLM counts and locks it."""
        return super().difference([*sizes, self.config.scheduler_config.max_num_batched_tokens])

    def hook(self, engine: Function, gate: Gate) -> Function:
        def apply(
            hidden_states: Tensor,
            w1: Tensor,
            w2: Tensor,
            topk_weights: Tensor,
            topk_ids: Tensor,
            *more: Any,
            **rest: Any,
        ) -> Any:
            is_known = not more and rest.get("expert_map") is self.expert_map and topk_ids.shape[1] == self.top_k
            if not torch.compiler.is_compiling() and is_known and gate.takes(hidden_states.shape[0]):
                quant = self.kernel.fused_experts.quant_config
                weights = w1, w2, quant.w1_scale, quant.w2_scale, self.first, self.all_experts
                try:
                    return _kernels.experts(hidden_states, topk_ids.int(), topk_weights, *weights, borrow=borrow)
                except Error as error:
                    gate.refused(error)
            return engine(hidden_states, w1, w2, topk_weights, topk_ids, *more, **rest)

        return apply


def offers(module: Any, config: Any) -> Iterator[Offer]:
    chosen = [value for holder in holders(module) for value in vars(holder).values()]
    linears = [each for each in chosen if hasattr(type(each), "apply_block_scaled_mm")]
    experts = [each for each in chosen if hasattr(type(each), "fused_experts") and hasattr(module, "forward_modular")]
    if (linears or experts) and envs.VLLM_BATCH_INVARIANT:
        raise Left("a choice by batch size would not be batch invariant")
    if linears and not isinstance(config.additional_config, dict):
        raise Left("the compile cache cannot be told of the change")
    yield from (VllmLinear(module, kernel) for kernel in linears[:1])
    yield from (VllmExperts(module, kernel, config) for kernel in experts[:1])


def start() -> None:
    load_model = BaseModelLoader.load_model

    @functools.wraps(load_model)
    def load_and_hook(self: Any, vllm_config: Any, *more: Any, **rest: Any) -> Any:
        model = load_model(self, vllm_config, *more, **rest)
        taken = Choices("vllm").follow(model.modules(), functools.partial(offers, config=vllm_config))
        if taken and isinstance(vllm_config.additional_config, dict):
            # It enters the key of the compile cache, which knows nothing of plugins.
            vllm_config.additional_config.setdefault("tiletune", []).extend(taken)
        return model

    BaseModelLoader.load_model = load_and_hook
