"""A plain softmax router of vLLM's, whose choice of experts our routing kernel makes as it sorts the tokens."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context, set_forward_context

from .._experts import Logits
from .._library import Error
from .experts import Experts, Routed
from .offer import Function, Gate


def is_plain(runner: Any) -> bool:
    """Whether it takes the top-k of a softmax and renormalises them, with no shared expert to run meanwhile."""
    router = runner.router
    is_softmax = type(router).__name__ == "FusedTopKRouter" and router.scoring_func == "softmax"
    return is_softmax and router.renormalize and router.eplb_state is None and runner._shared_experts is None


def padding_of(tokens: int) -> Tensor | None:
    """The rows that only fill a graph, where the engine gives them no expert."""
    marks = get_forward_context().is_padding if envs.VLLM_MOE_SKIP_PADDING else None
    return None if marks is None else marks[:tokens]


class VllmRouted(Routed):
    def __init__(self, runner: Any, experts: Experts, config: Any, native: Callable[[Tensor, Logits], Tensor]) -> None:
        self.runner, self.experts, self.config, self.native = runner, experts, config, native
        self.hooked = runner, "_apply_quant_method"

    def run(self, *inputs: Any) -> Tensor:
        x, logits = inputs
        with set_forward_context(None, self.config):
            return self.runner._apply_quant_method(x, logits, None)[1]

    def hook(self, engine: Function, gate: Gate) -> Function:
        router, top_k = self.runner.router, self.experts.shape.top_k

        def apply(hidden_states: Tensor, router_logits: Tensor, *more: Any, **rest: Any) -> Any:
            # A server that returns each token's experts reads them from the engine's router.
            is_known = router.capture_fn is None and router._routing_replay_out is None
            is_known = is_known and rest.get("hidden_states_scale") is None and not torch.compiler.is_compiling()
            if is_known and gate.takes(tokens := hidden_states.shape[0]):
                try:
                    return None, self.native(hidden_states, Logits(router_logits, top_k, padding_of(tokens)))
                except Error as error:
                    gate.refused(error)
            return engine(hidden_states, router_logits, *more, **rest)

        return apply
