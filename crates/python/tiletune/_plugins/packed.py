"""4-bit experts of either engine. They are read as the checkpoint has them, before the engine repacks them.

Once ours are the only weights, there is no falling back. So such a layer is taken at every batch size or at none.
"""

from __future__ import annotations

import abc
from typing import Any

import torch
from torch import Tensor

from .. import _experts
from .._experts import Stored
from .experts import Experts, Shape
from .offer import Gate, Left, Offer

PRODUCTS = ("w13", "w2")


def array_of(module: Any, product: str, *names: str) -> Any:
    found = (getattr(module, f"{product}_{name}", None) for name in names)
    return next((each for each in found if isinstance(each, Tensor)), None)


def values_of(module: Any, product: str = "w13") -> Tensor | None:
    """A product's weights, if they are packed into integers."""
    values = array_of(module, product, "qweight", "weight_packed", "weight")
    return values if values is not None and values.dtype in (torch.uint8, torch.int8, torch.int32) else None


def read(module: Any, product: str) -> tuple[Stored, str]:
    """One product's arrays and their order. If one of them means something else, the trial tells."""
    values, scales = values_of(module, product), array_of(module, product, "scales", "weight_scale", "weight_scale_inv")
    if values is None or scales is None or values.dim() != 3 or scales.dim() != 3:
        raise Left("its weights are in no 4-bit format that the kernel knows")
    if values.dtype == torch.int32 and values.shape[1] != scales.shape[1]:
        if scales.shape[2] == 8 * values.shape[2]:
            return Stored(values, scales, array_of(module, product, "qzeros")), "awq"
        # The engines take only symmetric GPTQ, whose zero points they ignore.
        if array_of(module, product, "weight_zero_point") is not None:
            raise Left("its zero points are transposed")
        return Stored(values, scales), "gptq"
    factors = array_of(module, product, "weight_scale_2")
    if (inverses := array_of(module, product, "weight_global_scale")) is not None:
        factors = 1 / inverses
    factors = None if factors is None else factors.reshape(len(values), -1)
    return Stored(values, scales, array_of(module, product, "weight_zero_point"), factors), "rows"


def _rows(array: Tensor, halves: int, count: int, interleaved: bool) -> Tensor:
    """The first `count` rows of each half, the gate's first."""
    apart = array.unflatten(1, (-1, halves)).transpose(1, 2) if interleaved else array.unflatten(1, (halves, -1))
    return apart[:, :, :count].flatten(1, 2)


class Packed(Experts):
    def __init__(self, module: Any, shape: Shape, width: int, hidden: int, has_bias: bool) -> None:
        """`width` and `hidden` are without the engine's padding."""
        stored, self.order = read(module, "w13")
        values, scales, zero_points, _ = stored
        groups = scales.shape[2 if self.order == "rows" else 1]
        kind = _experts.FP4_BY_SCALES.get(scales.dtype) or f"int4 by {hidden // groups}"
        stored_as = kind + " with zero points" * (zero_points is not None)
        super().__init__(module, shape, (len(values), width, hidden), stored_as, has_bias)
        self.has_bias, self.is_fp4, self.weights = has_bias, not kind.startswith("int4"), dict[str, Any]()

    def pack(self) -> None:
        if self.weights:
            return
        shape, both = self.shape, []
        sizes = (shape.halves(), self.width, self.hidden, shape.interleaved), (1, self.hidden, self.width, False)
        for product, name, (halves, n, k, interleaved) in zip(PRODUCTS, ("gate_up_bias", "down_bias"), sizes):
            stored = read(self.module, product)[0]
            if self.is_fp4:
                group = 16 if stored.factors is not None else 32
                values = _rows(stored.values.view(torch.uint8), halves, n, interleaved)[..., : k // 2]
                scales = _rows(stored.scales.view(torch.uint8), halves, n, interleaved)[..., : k // group]
                stored = stored._replace(values=values, scales=scales.contiguous().view(stored.scales.dtype))
            both.append(Stored(*(None if array is None else array.contiguous() for array in stored)))
            if self.has_bias:
                bias = _rows(array_of(self.module, product, "bias", "weight_bias"), halves, n, interleaved)
                self.weights[name] = bias.to(shape.dtype, copy=True).contiguous()
        packed = _experts.pack(both[0], both[1], shape.dtype, self.order, shape.interleaved and not self.is_fp4)
        self.weights |= dict(zip(("gate_up", "down", "packing"), packed))
        self.weights |= {"activation": shape.activation, "clamp": shape.clamp, "all_experts": shape.all_experts}

    def for_trial(self) -> Offer:
        """Holds both kernels' weights. The engine's turn to repack comes now, and not again."""
        self.pack()
        method = self.module.quant_method
        method.process_weights_after_loading(self.module)
        method.process_weights_after_loading = lambda *_: None
        return self

    def serve(self, gate: Gate) -> None:
        self.pack()
        module = self.module
        for name in [*vars(module), *dict(module.named_parameters(recurse=False))]:
            if name.startswith(tuple(f"{product}_" for product in PRODUCTS)):
                delattr(module, name)
        for product, name in zip(PRODUCTS, ("gate_up", "down")):
            module.register_parameter(f"{product}_weight", torch.nn.Parameter(self.weights[name], False))
        self.replace_method()

    @abc.abstractmethod
    def replace_method(self) -> None:
        """Makes the native kernel the layer's only one, and lets go of all that the engine's held."""
