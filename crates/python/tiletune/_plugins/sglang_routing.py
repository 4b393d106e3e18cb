"""A plain softmax router of SGLang's, whose choice of experts our routing kernel makes as it sorts the tokens."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import torch
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import is_in_tc_piecewise_cuda_graph
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer
from torch import Tensor

from .experts import Experts, Routed
from .offer import Function, Gate

# These hand the router's choices straight to the experts. Another model may read them.
BLOCKS = ("Qwen3MoeSparseMoeBlock", "MixtralMoE")
# The fields of a router's config that do not bear on its choices. Any other keeps its default.
CONFIG_FIELDS = {
    *("top_k", "layer_id", "torch_native", "output_format", "runner_backend", "routing_method_type"),
    *("allow_routed_experts_capture", "shared_experts"),
}


def routers_of(modules: Iterable[Any]) -> dict[Any, Any]:
    """For each expert layer of a known block, its router."""
    return {block.experts: block.topk for block in modules if type(block).__name__ in BLOCKS}


def is_plain(router: Any, module: Any) -> bool:
    """Whether it takes the top-k of a softmax and renormalises them, among experts that are all on this rank."""
    config = router.topk_config
    others = [(getattr(config, field.name), field) for field in fields(config) if field.name not in CONFIG_FIELDS]
    is_softmax = all(not isinstance(value, Tensor) and value == field.default for value, field in others)
    return is_softmax and module.moe_ep_size == 1 and not (module.num_fused_shared_experts or module.reduce_results)


def is_unwatched(router: Any) -> bool:
    """Whether nothing records the choices, masks them or moves them to other experts."""
    recorder = type(get_global_expert_distribution_recorder()).__name__
    # From 1.0 a router finds its padding and its placement by itself.
    is_alone = all(each is None for each in getattr(router, "routing_inputs", tuple)())
    return is_alone and recorder.endswith("Noop") and get_global_experts_capturer() is None


class SglangRouted(Routed):
    """The experts' hook gets no ids and, in place of their weights, what calls the engine's router after all."""

    def __init__(self, router: Any, experts: Experts) -> None:
        self.router, self.experts, self.hooked = router, experts, (router, "forward")

    def run(self, *inputs: Any) -> Tensor:
        x, logits = inputs
        return self.experts.module(x, self.router(x, logits))

    def hooks(self) -> list[Any]:
        """Its own hook works only with that of the experts."""
        return self.experts.hooks()

    def hook(self, engine: Function, gate: Gate) -> Function:
        def choose(hidden_states: Tensor, router_logits: Tensor, **rest: Any) -> Any:
            is_known = not (rest or torch.compiler.is_compiling() or is_in_tc_piecewise_cuda_graph())
            if is_known and gate.takes(hidden_states.shape[0]) and is_unwatched(self.router):
                return StandardTopKOutput(functools.partial(engine, hidden_states, router_logits), None, router_logits)
            return engine(hidden_states, router_logits, **rest)

        return choose
