"""A block-FP8 linear layer of either engine."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._library import Error
from .offer import FP8_TOLERANCE, Function, Gate, Left, Offer, named, normal

# A compiled graph serves many batch sizes, so it holds one operator that chooses as it runs. That finds its layer by
# name, which is the same in every process that may load the graph from a cache.
_CHOOSERS: dict[str, Function] = {}


def _served(x: Tensor, weight: Tensor, scales: Tensor, x_scales: Tensor | None, _: torch.dtype, kind: str) -> Tensor:
    return _CHOOSERS[kind](x, weight, scales, x_scales)


def _output(x: Tensor, weight: Tensor, _scales: Tensor, _x_scales: Any, dtype: torch.dtype, _kind: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


_LIBRARY = torch.library.Library("tiletune", "FRAGMENT")
_LIBRARY.define(
    "_served(Tensor x, Tensor weight, Tensor scales, Tensor? x_scales, ScalarType dtype, str kind) -> Tensor"
)
_LIBRARY.impl("_served", _served, "CompositeExplicitAutograd")
torch.library.register_fake("tiletune::_served", _output, lib=_LIBRARY)


class Linear(Offer):
    tolerance = FP8_TOLERANCE

    def __init__(self, module: Any, dtype: torch.dtype, rival: str, is_quantised: bool = False) -> None:
        """`is_quantised` if the engine quantises the input before the function that is hooked."""
        if module.weight.dtype != _kernels.FP8 or module.weight.dim() != 2:
            raise Left(f"{rival} has repacked its weights")
        self.module, self.dtype, self.rival, self.shape = module, dtype, rival, module.weight.shape
        self.input_dtype = _kernels.FP8 if is_quantised else dtype
        self.layer = f"block-FP8 linear {self.shape[0]}x{self.shape[1]} in {named(dtype)}"

    def inputs(self, tokens: int, turns: int) -> list[tuple[Any, ...]]:
        return [(normal("x", (tokens, self.shape[1]), self.dtype, self.module.weight.device),)]

    def run(self, *inputs: Any) -> Tensor:
        return self.module.quant_method.apply(self.module, *inputs)

    def chooser(self, engine: Function, gate: Gate) -> Function:
        """Both `engine` and the result take the input, the weight, its scales and the input's."""
        dtype, input_dtype, shape = self.dtype, self.input_dtype, self.shape
        kind, is_quantised = f"{self.layer}, {self.rival}", input_dtype != dtype

        def choose(x: Tensor, weight: Tensor, scales: Tensor, x_scales: Tensor | None) -> Tensor:
            if gate.takes(x.numel() // shape[1]):
                try:
                    return _kernels.block_fp8_linear(x, weight, scales, x_scales if is_quantised else None, dtype, True)
                except Error as error:
                    gate.refused(error)
            return engine(x, weight, scales, x_scales)

        def call(x: Tensor, weight: Tensor, scales: Tensor, x_scales: Tensor | None) -> Tensor:
            if x.dtype != input_dtype or weight.shape != shape:
                return engine(x, weight, scales, x_scales)
            if torch.compiler.is_compiling():
                return torch.ops.tiletune._served(x, weight, scales, x_scales, dtype, kind)
            return choose(x, weight, scales, x_scales)

        if gate.spans:
            _CHOOSERS[kind] = choose
        return call
