"""The operators' work: check the tensors, make the output, launch. `ops` describes them.

What a layer's weights decide is worked out once for each shape. `launch.rs` reads the words of each launch.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Size, Tensor

from ._gpu import Kernel, address, expect, kernel, sizes
from ._library import Error

FP8 = torch.float8_e4m3fn
BLOCK = 128


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def _rows(x: Tensor, columns: int) -> int:
    if x.dim() != 2 or x.shape[1] != columns:
        raise Error(f"x must be [tokens, {columns}], and is {list(x.shape)}")
    return x.shape[0]  # type: ignore[no-any-return]


@functools.cache
def _linear(device: int, dtype: torch.dtype, shape: Size) -> tuple[Kernel, tuple[int, int]]:
    n, k = sizes("weight", shape, 2)
    return kernel(device, dtype, kind="linear", n=n, k=k), (blocks(n), blocks(k))


def block_fp8_linear(
    x: Tensor, weight: Tensor, scales: Tensor, x_scales: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    device, own, shape, outer = x.get_device(), x.dtype, weight.shape, x.shape
    if dtype is None:
        dtype = own if x_scales is None else torch.bfloat16
    if own != (dtype if x_scales is None else FP8):
        raise Error(f"x is {own}, and must be {dtype} with no x_scales, or {FP8} with them")
    loaded, scale_shape = _linear(device, dtype, shape)
    n, k = shape
    if not outer or outer[-1] != k:
        raise Error(f"x must be [..., {k}], and is {list(outer)}")
    tokens, given = x.numel() // k, (0, 0, 0)
    if x_scales is not None:
        wanted = (tokens, scale_shape[1])
        if x_scales.dtype != torch.float32 or x_scales.shape != wanted or x_scales.get_device() != device:
            raise Error(f"x_scales must be torch.float32 of {list(wanted)}, on x's device")
        given = (x_scales.data_ptr(), *x_scales.stride())
    output = x.new_empty((tokens, n) if len(outer) == 2 else (*outer[:-1], n), dtype=dtype)
    loaded.launch(
        tokens,
        address("x", x, device),
        expect("weight", weight, FP8, shape, device),
        expect("scales", scales, torch.float32, scale_shape, device),
        output.data_ptr(),
        *given,
        works=x_scales is None,
    )
    return output


def scaling(gate_up: Size, scales: Size | None) -> str | None:
    """What one scale of an expert covers."""
    if scales is None:
        return None
    count, rows, columns = gate_up
    for name, shapes in _scale_shapes(count, rows, columns).items():
        if scales in shapes:
            return name
    raise Error(f"scales of {list(scales)} are not one for each expert, row or 128 by 128 block of {list(gate_up)}")


def _scale_shapes(count: int, rows: int, columns: int) -> dict[str, list[tuple[int, ...]]]:
    return {
        "block": [(count, blocks(rows), blocks(columns))],
        "channel": [(count, rows), (count, rows, 1)],
        "tensor": [(count,), (count, 1), (count, 1, 1)],
    }


@functools.cache
def _experts(
    device: int, dtype: torch.dtype, gate_up: Size, top_k: int, every: int, up: Size | None, down: Size | None
) -> tuple[Kernel, tuple[int, int, int]]:
    count, rows, hidden = sizes("gate_up", gate_up, 3)
    width, covers = rows // 2, scaling(gate_up, up)
    if rows % 2:
        raise Error(f"gate_up must have as many gate rows as up rows, and is {list(gate_up)}")
    if down not in (_scale_shapes(count, hidden, width)[covers] if covers else [None]):
        raise Error("the scales of gate_up and of down must be of one kind, or both be left out")
    layer = {"experts": count, "all_experts": every or count, "top_k": top_k, "hidden": hidden, "width": width}
    return kernel(device, dtype, kind="experts", scaling=covers, **layer), (count, hidden, width)


@functools.lru_cache
def _bits(factor: float) -> int:
    return int.from_bytes(struct.pack("<d", factor), "little")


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
    borrow: Callable[[int], Any] | None = None,
) -> Tensor:
    device, dtype, shape = x.get_device(), x.dtype, gate_up.shape
    if ids.dim() != 2 or first_expert < 0:
        raise Error(f"ids must be [tokens, top_k] and first_expert 0 or more: {list(ids.shape)}, {first_expert}")
    top_k, scales = ids.shape[1], (gate_up_scales, down_scales)
    scale_shapes = [None if each is None else each.shape for each in scales]
    loaded, down_shape = _experts(device, dtype, shape, top_k, all_experts, *scale_shapes)
    tokens, stored = _rows(x, shape[2]), dtype if gate_up_scales is None else FP8
    output = x if in_place else torch.empty_like(x)
    loaded.launch(
        tokens,
        address("x", x, device),
        expect("ids", ids, torch.int32, (tokens, top_k), device),
        expect("weights", weights, torch.float32, (tokens, top_k), device),
        expect("gate_up", gate_up, stored, shape, device),
        expect("down", down, stored, down_shape, device),
        *[0 if each is None else expect("the scales", each, torch.float32, each.shape, device) for each in scales],
        output.data_ptr(),
        first_expert,
        _bits(factor),
        borrow=borrow,
    )
    return output


def _segments(bounds: Tensor, slots: Tensor, ranks: Tensor, order: Tensor, pool: int, device: int) -> tuple[int, ...]:
    count = slots.numel()
    return (
        expect("bounds", bounds, torch.int32, (count + 1,), device),
        expect("slots", slots, torch.int32, (count,), device),
        expect("ranks", ranks, torch.int32, (pool,), device),
        expect("permutation", order, torch.int32, (order.numel(),), device),
    )


@functools.cache
def _shrink(device: int, dtype: torch.dtype, shape: Size, slices: int) -> Kernel:
    pool, rows, columns = sizes("weights", shape, 3)
    if not 1 <= slices <= 64 or rows % slices:
        raise Error(f"weights of {list(shape)} do not hold {slices} slices of one rank, or those are not 1 to 64")
    return kernel(device, dtype, kind="shrink", input=columns, slices=slices, rank=rows // slices, slots=pool)


def lora_shrink(
    x: Tensor, weights: Tensor, slices: int, bounds: Tensor, slots: Tensor, ranks: Tensor, permutation: Tensor
) -> Tensor:
    device, dtype, shape = x.get_device(), x.dtype, weights.shape
    loaded, tokens = _shrink(device, dtype, shape, slices), _rows(x, shape[2])
    output = x.new_empty((tokens, shape[1]))
    loaded.launch(
        tokens,
        slots.numel(),
        address("x", x, device),
        expect("weights", weights, dtype, shape, device),
        *_segments(bounds, slots, ranks, permutation, shape[0], device),
        0,
        output.data_ptr(),
        0,
        works=False,
    )
    return output


@functools.cache
def _expand(device: int, dtype: torch.dtype, shape: Size, slices: tuple[int, ...]) -> Kernel:
    pool, rows, rank = sizes("weights", shape, 3)
    if sum(slices) != rows or min(slices) < 1:
        raise Error(f"slices of {list(slices)} do not add up to the {rows} rows of weights")
    return kernel(device, dtype, kind="expand", slices=slices, rank=rank, slots=pool)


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
    device, dtype, shape = x.get_device(), x.dtype, weights.shape
    loaded = _expand(device, dtype, shape, tuple(slices))
    pool, width, rank = shape
    tokens = _rows(x, len(slices) * rank)
    if output.dtype != dtype or output.shape != (tokens, width) or output.get_device() != device:
        raise Error(f"output must be {dtype} of {[tokens, width]}, on x's device")
    row_stride, column_stride = output.stride()
    if tokens and (column_stride != 1 or row_stride == 0):
        raise Error(f"each row of output must be contiguous and its own, and the strides are {output.stride()}")
    loaded.launch(
        tokens,
        slots.numel(),
        address("x", x, device),
        expect("weights", weights, dtype, shape, device),
        *_segments(bounds, slots, ranks, permutation, pool, device),
        expect("scalings", scalings, torch.float32, (pool,), device),
        output.data_ptr(),
        row_stride if tokens > 1 else 0,
        works=False,
    )


@functools.cache
def _mot(device: int, dtype: torch.dtype, shape: Size, stored: torch.dtype, bias: bool, scales: Size | None) -> Kernel:
    n, k = sizes("text_weight", shape, 2)
    weights = {dtype: "plain", FP8: "fp8", torch.int8: "int8"}.get(stored)
    if weights is None:
        raise Error(f"the weights must be {dtype}, {FP8} or torch.int8, and are {stored}")
    if (scales is None) != (weights == "plain") or (scales is not None and math.prod(scales) not in (1, n)):
        raise Error(f"8-bit weights, and only those, have 1 or {n} scales")
    return kernel(device, dtype, kind="mot", n=n, k=k, bias=bias, weights=weights)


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
    device, dtype, shape, stored = x.get_device(), x.dtype, text_weight.shape, text_weight.dtype
    if (text_bias is None) != (vae_bias is None) or (text_scales is None) != (vae_scales is None):
        raise Error("a bias, and likewise scales, are given for both sides or for neither")
    scale_shape = None if text_scales is None else text_scales.shape
    loaded, tokens = _mot(device, dtype, shape, stored, text_bias is not None, scale_shape), _rows(x, shape[1])
    if text_rows.numel() + vae_rows.numel() != tokens:
        raise Error(f"{text_rows.numel()} text rows and {vae_rows.numel()} VAE rows are not x's {tokens}")

    def side(name: str, rows: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> tuple[int, ...]:
        return (
            rows.numel(),
            expect(f"{name}_rows", rows, torch.int64, (rows.numel(),), device),
            expect(f"{name}_weight", weight, stored, shape, device),
            0 if scales is None else expect(f"{name}_scales", scales, torch.float32, scale_shape or (), device),
            0 if bias is None else expect(f"{name}_bias", bias, dtype, (shape[0],), device),
        )

    output = x.new_empty((tokens, shape[0]))
    loaded.launch(
        tokens,
        address("x", x, device),
        output.data_ptr(),
        text_scales is not None and text_scales.numel() > 1,
        *side("text", text_rows, text_weight, text_scales, text_bias),
        *side("vae", vae_rows, vae_weight, vae_scales, vae_bias),
    )
    return output
