"""From an operator's weights to its kernel, once for each shape. The kernel checks each call; `ops` describes them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Size, Tensor

from ._gpu import kernel
from ._library import Error

FP8 = torch.float8_e4m3fn
BLOCK = 128


def _sizes(name: str, shape: Size, axes: int) -> Size:
    if len(shape) != axes or 0 in shape:
        raise Error(f"{name} must have {axes} axes and not be empty, and is {list(shape)}")
    return shape


@functools.cache
def _linear(device: int, dtype: torch.dtype, shape: Size) -> Any:
    n, k = _sizes("weight", shape, 2)
    return kernel(device, dtype, kind="linear", n=n, k=k).linear


def block_fp8_linear(
    x: Tensor, weight: Tensor, scales: Tensor, x_scales: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    if dtype is None:
        dtype = x.dtype if x_scales is None else torch.bfloat16
    return _linear(x.get_device(), dtype, weight.shape)(x, weight, scales, x_scales)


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


@functools.cache
def _experts(
    device: int, dtype: torch.dtype, gate_up: Size, top_k: int, every: int, up: Size | None, down: Size | None
) -> Any:
    count, rows, hidden = _sizes("gate_up", gate_up, 3)
    width, covers = rows // 2, scaling(gate_up, up)
    if down not in (_scale_shapes(count, hidden, width)[covers] if covers else [None]):
        raise Error("the scales of gate_up and of down must be of one kind, or both be left out")
    layer = {"experts": count, "all_experts": every or count, "top_k": top_k, "hidden": hidden, "width": width}
    return kernel(device, dtype, kind="experts", scales=covers and [covers, [up, down]], **layer).experts


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    first_expert: int = 0,
    all_experts: int = 0,
    factor: float = 1.0,
    *,
    in_place: bool = False,
    borrow: Callable[[int], Tensor] | None = None,
) -> Tensor:
    """`borrow` gives a workspace of so many bytes, in place of torch's allocator."""
    if ids.dim() != 2:
        raise Error(f"ids must be [tokens, top_k], and is {list(ids.shape)}")
    up_shape = None if gate_up_scales is None else gate_up_scales.shape
    down_shape = None if down_scales is None else down_scales.shape
    run = _experts(x.get_device(), x.dtype, gate_up.shape, ids.shape[1], all_experts, up_shape, down_shape)
    return run(
        x, (ids, weights), (gate_up, down, gate_up_scales, down_scales), (first_expert, factor), in_place, borrow
    )


@functools.cache
def _shrink(device: int, dtype: torch.dtype, shape: Size, slices: int) -> Any:
    pool, rows, columns = _sizes("weights", shape, 3)
    if not 1 <= slices <= 64 or rows % slices:
        raise Error(f"weights of {list(shape)} do not hold {slices} slices of one rank, or those are not 1 to 64")
    return kernel(device, dtype, kind="shrink", input=columns, slices=slices, rank=rows // slices, slots=pool).shrink


def lora_shrink(
    x: Tensor, weights: Tensor, slices: int, bounds: Tensor, slots: Tensor, ranks: Tensor, permutation: Tensor
) -> Tensor:
    return _shrink(x.get_device(), x.dtype, weights.shape, slices)(x, weights, (bounds, slots, ranks, permutation))


@functools.cache
def _expand(device: int, dtype: torch.dtype, shape: Size, slices: tuple[int, ...]) -> Any:
    pool, rows, rank = _sizes("weights", shape, 3)
    if sum(slices) != rows or min(slices) < 1:
        raise Error(f"slices of {list(slices)} do not add up to the {rows} rows of weights")
    return kernel(device, dtype, kind="expand", slices=slices, rank=rank, slots=pool).expand


def lora_expand(
    output: Tensor,
    x: Tensor,
    weights: Tensor,
    slices: Sequence[int],
    scalings: Tensor,
    bounds: Tensor,
    slots: Tensor,
    ranks: Tensor,
    permutation: Tensor,
) -> None:
    run = _expand(x.get_device(), x.dtype, weights.shape, tuple(slices))
    run(output, x, weights, scalings, (bounds, slots, ranks, permutation))


@functools.cache
def _mot(device: int, dtype: torch.dtype, shape: Size, stored: torch.dtype, bias: bool, scales: Size | None) -> Any:
    n, k = _sizes("text_weight", shape, 2)
    weights = {dtype: "plain", FP8: "fp8", torch.int8: "int8"}.get(stored)
    if weights is None:
        raise Error(f"the weights must be {dtype}, {FP8} or torch.int8, and are {stored}")
    if (scales is None) != (weights == "plain") or (scales is not None and math.prod(scales) not in (1, n)):
        raise Error(f"8-bit weights, and only those, have 1 or {n} scales")
    return kernel(device, dtype, kind="mot", n=n, k=k, bias=bias, weights=weights, scale_shape=scales or ()).mot


def mot_linear(
    x: Tensor,
    text_rows: Tensor,
    vae_rows: Tensor,
    text_weight: Tensor,
    vae_weight: Tensor,
    text_bias: Tensor | None = None,
    vae_bias: Tensor | None = None,
    text_scales: Tensor | None = None,
    vae_scales: Tensor | None = None,
) -> Tensor:
    scales = None if text_scales is None else text_scales.shape
    run = _mot(x.get_device(), x.dtype, text_weight.shape, text_weight.dtype, text_bias is not None, scales)
    return run(x, ((text_rows, text_weight, text_bias, text_scales), (vae_rows, vae_weight, vae_bias, vae_scales)))
