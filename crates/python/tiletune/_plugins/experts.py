"""An expert layer of either engine."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .offer import FP8_TOLERANCE, PLAIN_TOLERANCE, Left, Offer, named, normal, numbers

# The spread of the experts' log popularity, and how many routings take turns, as in tuning.
SKEW, ROUTINGS = 0.3, 16


class Experts(Offer):
    def __init__(self, module: Any, dtype: torch.dtype, scales: Tensor | None, top_k: int, all_experts: int) -> None:
        weights = module.w13_weight
        if weights.dtype != (dtype if scales is None else _kernels.FP8):
            raise Left(f"its weights are {named(weights.dtype)}")
        self.module, self.dtype, self.top_k, self.all_experts = module, dtype, top_k, all_experts
        self.count, rows, self.hidden = weights.shape
        covers = _kernels.scaling(weights.shape, None if scales is None else scales.shape)
        self.tolerance = FP8_TOLERANCE if covers else PLAIN_TOLERANCE
        stored = f"FP8 by {covers} and " if covers else ""
        sizes = f"{self.count} of {all_experts}, top {top_k}, {rows // 2}x{self.hidden}"
        self.layer = f"experts {sizes} in {stored}{named(dtype)}"

    def inputs(self, tokens: int, turns: int) -> list[tuple[Any, ...]]:
        """The input, the experts' weights and their ids among all ranks'."""
        device = self.module.w13_weight.device
        x, calls = normal("x", (tokens, self.hidden), self.dtype, device), []
        for turn in range(min(turns, ROUTINGS)):
            waits = torch.empty(tokens, self.all_experts, dtype=torch.float32, device=device)
            waits.exponential_(generator=numbers(f"routing {turn}", device))
            logits = SKEW * normal(f"popularity {turn}", (self.all_experts,), torch.float32, device) - waits.log()
            best, ids = logits.topk(self.top_k)
            calls.append((x, best.softmax(-1), ids.int()))
        return calls
