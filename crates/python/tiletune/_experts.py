"""From an expert layer's weights to its kernel, once for each shape, and 4-bit weights into the order that it reads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import Size, Tensor

from ._gpu import kernel
from ._kernels import BLOCK, FP8, sizes
from ._library import Error

ACTIVATIONS = {"silu": "Silu", "gelu": "Gelu", "gelu_tanh": "GeluTanh", "relu2": "ReluSquared"}
ORDERS = ("rows", "gptq", "awq")
FP4_BY_SCALES = {torch.uint8: "mxfp4", torch.float8_e8m0fnu: "mxfp4", FP8: "nvfp4"}


class Stored(NamedTuple):
    """One product's 4-bit weights, as a checkpoint has them; see `ops.pack_experts`."""

    values: Tensor
    scales: Tensor
    zero_points: Tensor | None = None
    factors: Tensor | None = None


class Logits(NamedTuple):
    """In place of ids and weights: each token takes the top-k of a softmax, renormalised, or as `padding` none."""

    values: Tensor
    top_k: int
    padding: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.top_k


def _scale_shapes(count: int, rows: int, columns: int) -> dict[str, list[tuple[int, ...]]]:
    return {
        "block": [(count, -(-rows // BLOCK), -(-columns // BLOCK))],
        "channel": [(count, rows), (count, rows, 1)],
        "tensor": [(count,), (count, 1), (count, 1, 1)],
    }


def scaling(gate_up: Size, scales: Size | None) -> str | None:
    """What one scale of an expert covers."""
    if scales is None:
        return None
    for name, shapes in _scale_shapes(*gate_up).items():
        if scales in shapes:
            return name
    raise Error(f"scales of {list(scales)} are not one for each expert, row or 128 by 128 block of {list(gate_up)}")


def _activation(name: str, clamp: tuple[float, ...]) -> object:
    if name == "clamped_swiglu" and len(clamp) == 3:
        return {"ClampedSwiglu": dict(zip(("limit", "alpha", "beta"), clamp))}
    if name not in ACTIVATIONS or clamp:
        raise Error(f"the activation is one of {', '.join(ACTIVATIONS)}, or clamped_swiglu with 3 numbers in clamp")
    return ACTIVATIONS[name]


class Packing(NamedTuple):
    """What packed weights were made for. As text it can pass through an operator."""

    kind: str
    group: int
    zero_points: int
    hidden: int
    width: int
    gated: int
    dtype: str

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Packing:
        words = text.split()
        if len(words) != 7 or not all(word.isdecimal() for word in words[1:6]):
            raise Error(f"packing must be what pack_experts gave, and is {text!r}")
        group, zero_points, hidden, width, gated = map(int, words[1:6])
        return cls(words[0], group, zero_points, hidden, width, gated, words[6])

    def layer(self) -> dict[str, object]:
        int4 = {"int4": {"group": self.group, "zero_points": bool(self.zero_points)}}
        return {"hidden": self.hidden, "width": self.width, "weights": int4 if self.kind == "int4" else self.kind}


@functools.cache
def _load(
    device: int,
    dtype: torch.dtype,
    gate_up: Size,
    top_k: int,
    every: int,
    scales: tuple[Size | None, Size | None],
    bias: bool,
    activation: str,
    clamp: tuple[float, ...],
    packing: str,
) -> Any:
    halves, (up, down) = 1 if activation == "relu2" else 2, scales
    if packing:
        made, count = Packing.parse(packing), sizes("gate_up", gate_up, 2)[0]
        if (made.dtype, made.gated + 1, up, down) != (str(dtype), halves, None, None):
            raise Error(
                f"these weights hold their scales, and are for {made.dtype} with{'out' * (not made.gated)} a gate"
            )
        layer = made.layer()
    else:
        count, rows, hidden = sizes("gate_up", gate_up, 3)
        width, covers = rows // halves, scaling(gate_up, up)
        if down not in (_scale_shapes(count, hidden, width)[covers] if covers else [None]):
            raise Error("the scales of gate_up and of down must be of one kind, or both be left out")
        layer = {"hidden": hidden, "width": width, "weights": {"fp8": [covers, scales]} if covers else "plain"}
    layer |= {"experts": count, "all_experts": every or count, "top_k": top_k, "bias": bias}
    return kernel(device, dtype, kind="experts", activation=_activation(activation, clamp), **layer).experts


def experts(
    x: Tensor,
    ids: Tensor | Logits,
    weights: Tensor | None,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    first_expert: int = 0,
    all_experts: int = 0,
    factor: float = 1.0,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    clamp: Sequence[float] = (),
    packing: str = "",
    *,
    in_place: bool = False,
    borrow: Callable[[int], Tensor] | None = None,
) -> Tensor:
    """`borrow` gives a workspace of so many bytes, in place of torch's allocator."""
    choices = ids.shape
    if len(choices) != 2:
        raise Error(f"ids must be [tokens, top_k], and is {list(choices)}")
    up_shape = None if gate_up_scales is None else gate_up_scales.shape
    down_shape = None if down_scales is None else down_scales.shape
    has_bias = gate_up_bias is not None or down_bias is not None
    device, shape, scales = x.get_device(), gate_up.shape, (up_shape, down_shape)
    run = _load(device, x.dtype, shape, choices[1], all_experts, scales, has_bias, activation, tuple(clamp), packing)
    return run(
        x, ids, weights, gate_up, gate_up_scales, gate_up_bias, down, down_scales, down_bias,
        first_expert, factor, in_place, borrow,
    )  # fmt: skip


def _matrix(name: str, stored: Stored, order: str) -> tuple[int, int, int]:
    """Its rows, its columns and those of a group."""
    count, first, second = sizes(f"the values of {name}", stored.values.shape, 3)
    each = 2 * stored.values.element_size()
    rows, columns = {"rows": (first, second * each), "gptq": (second, first * 8), "awq": (second * 8, first)}[order]
    groups = sizes(f"the scales of {name}", stored.scales.shape, 3)[2 if order == "rows" else 1]
    for what, own, packed in (("scales", stored.scales, rows), ("zero points", stored.zero_points, rows // 8)):
        shape = (count, packed, groups) if order == "rows" else (count, groups, packed)
        if own is not None and (own.shape != shape or columns % groups):
            raise Error(f"the {what} of {name} are {list(own.shape)}, and it has {rows} rows of {columns} columns")
    return rows, columns, columns // groups


def pack(
    gate_up: Stored, down: Stored, dtype: torch.dtype, order: str, interleaved: bool
) -> tuple[Tensor, Tensor, str]:
    if order not in ORDERS:
        raise Error(f"the order is one of {', '.join(ORDERS)}, and not {order!r}")
    (rows, hidden, group), (down_rows, width, down_group) = (
        _matrix("gate_up", gate_up, order),
        _matrix("down", down, order),
    )
    kind = {**FP4_BY_SCALES, dtype: "int4"}.get(gate_up.scales.dtype)
    if kind is None or down.scales.dtype != gate_up.scales.dtype:
        raise Error(f"the scales of both must be torch.uint8, {FP8} or {dtype}")
    if down_rows != hidden or rows not in (width, 2 * width) or group != down_group:
        raise Error(f"gate_up is {rows}x{hidden} in groups of {group}, and down {down_rows}x{width} in {down_group}")
    made = Packing(kind, group, int(gate_up.zero_points is not None), hidden, width, int(rows > width), str(dtype))
    layer = made.layer() | {"experts": len(gate_up.values), "all_experts": len(gate_up.values), "top_k": 1}
    layer |= {"bias": False, "activation": ACTIVATIONS["silu" if made.gated else "relu2"]}
    run = kernel(gate_up.values.get_device(), dtype, kind="repack", **layer).repack
    packed_up, packed_down = run((tuple(gate_up), tuple(down)), ORDERS.index(order), interleaved)
    return packed_up, packed_down, str(made)
