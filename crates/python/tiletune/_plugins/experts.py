"""An expert layer of either engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _experts, _kernels
from .offer import FP8_TOLERANCE, PLAIN_TOLERANCE, Left, Offer, named, normal, numbers

# The spread of the experts' log popularity, and how many routings take turns, as in tuning.
SKEW, ROUTINGS = 0.3, 16


class Shape(NamedTuple):
    """What a layer computes. `activation` and `clamp` are as `ops.experts` takes them."""

    dtype: torch.dtype
    top_k: int
    all_experts: int
    activation: str = "silu"
    clamp: tuple[float, ...] = ()
    # Whether the engine's gate and up rows alternate.
    interleaved: bool = False

    def halves(self) -> int:
        return 1 if self.activation == "relu2" else 2


class Experts(Offer):
    def __init__(self, module: Any, shape: Shape, sizes: tuple[int, int, int], stored: str, has_bias: bool) -> None:
        """`sizes` are the experts, their width and the hidden size. `stored` is empty for 16-bit weights."""
        self.module, self.shape, self.is_quantised = module, shape, bool(stored)
        self.count, self.width, self.hidden = sizes
        self.device = next(module.parameters()).device
        self.tolerance = FP8_TOLERANCE if stored.startswith("FP8") else PLAIN_TOLERANCE
        layer = f"{self.count} of {shape.all_experts}, top {shape.top_k}, {self.width}x{self.hidden}"
        extras = [shape.activation] * (shape.activation != "silu") + ["a bias"] * has_bias
        self.layer = f"experts {layer} in " + " and ".join([stored] * bool(stored) + [named(shape.dtype), *extras])

    def inputs(self, tokens: int, turns: int) -> list[tuple[Any, ...]]:
        """The input, the experts' weights and their ids among all ranks'."""
        device, every = self.device, self.shape.all_experts
        x, calls = normal("x", (tokens, self.hidden), self.shape.dtype, device), []
        for turn in range(min(turns, ROUTINGS)):
            waits = torch.empty(tokens, every, dtype=torch.float32, device=device)
            waits.exponential_(generator=numbers(f"routing {turn}", device))
            logits = SKEW * normal(f"popularity {turn}", (every,), torch.float32, device) - waits.log()
            best, ids = logits.topk(self.shape.top_k)
            calls.append((x, best.softmax(-1), ids.int()))
        return calls

    def logits(self, weights: Tensor, ids: Tensor) -> Tensor:
        """Those that make the same choices."""
        unchosen = torch.full((len(ids), self.shape.all_experts), -30.0, device=self.device, dtype=torch.float32)
        return unchosen.scatter(1, ids.long(), weights.log()).to(self.shape.dtype)

    def routed(self) -> list[Routed]:
        """Its router, if our routing kernel can stand in for that."""
        return []

    def hooks(self) -> list[Any]:
        return super().hooks() + [(*each.hooked, each.hook) for each in self.routed()]

    def difference(self, sizes: Sequence[int]) -> float:
        return max([super().difference(sizes), *(each.difference(sizes) for each in self.routed())])


class Routed(Offer):
    """An expert layer from its logits. It is not raced: it saves a kernel wherever the layer itself is taken."""

    experts: Experts

    def inputs(self, tokens: int, turns: int) -> list[tuple[Any, ...]]:
        return [(x, self.experts.logits(weights, ids)) for x, weights, ids, *_ in self.experts.inputs(tokens, turns)]


def in_place(module: Any, shape: Shape, scales: Tensor | None) -> tuple[tuple[int, int, int], str]:
    """The sizes and the format of weights that the kernel reads where they lie."""
    weights = module.w13_weight
    if weights.dtype != (shape.dtype if scales is None else _kernels.FP8):
        raise Left(f"its weights are {named(weights.dtype)}")
    if shape.interleaved:
        raise Left("its gate and up rows alternate")
    count, rows, hidden = weights.shape
    covers = _experts.scaling(weights.shape, None if scales is None else scales.shape)
    return (count, rows // shape.halves(), hidden), f"FP8 by {covers}" if covers else ""
