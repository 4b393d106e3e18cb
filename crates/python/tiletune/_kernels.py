"""From an operator's weights to its kernel, once for each shape. The kernel checks each call; `ops` describes them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor

from ._gpu import kernel
from ._library import Error

FP8 = torch.float8_e4m3fn
BLOCK = 128


def sizes(name: str, shape: Size, axes: int) -> Size:
    if len(shape) != axes or 0 in shape:
        raise Error(f"{name} must have {axes} axes and not be empty, and is {list(shape)}")
    return shape


@functools.cache
def _linear(device: int, dtype: torch.dtype, shape: Size) -> Any:
    n, k = sizes("weight", shape, 2)
    return kernel(device, dtype, kind="linear", n=n, k=k).linear


def block_fp8_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    x_scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
    settled: bool = False,
) -> Tensor:
    if dtype is None:
        dtype = x.dtype if x_scales is None else torch.bfloat16
    return _linear(x.get_device(), dtype, weight.shape)(x, weight, scales, x_scales, settled)


@functools.cache
def _norm(device: int, dtype: torch.dtype, shape: Size) -> Any:
    return kernel(device, dtype, kind="norm", columns=sizes("weight", shape, 1)[0]).norm


def norm(x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    """The RMS norm of `x + residual`, that sum, and the norm in FP8 with its scales as `[blocks, tokens]`."""
    return tuple(_norm(x.get_device(), x.dtype, weight.shape)(x, residual, weight, epsilon))


@functools.cache
def _gated(device: int, dtype: torch.dtype, shape: Size) -> Any:
    n, k = sizes("weight", shape, 2)
    return kernel(device, dtype, kind="gated", n=n, k=k).gated


def gated(x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """`silu(gate) * up` of a block-FP8 product, rounded to `dtype` and then quantised as `norm` does it."""
    return tuple(_gated(x.get_device(), dtype, weight.shape)((x, x_scales, weight, scales)))


@functools.cache
def _shrink(device: int, dtype: torch.dtype, shape: Size, slices: int) -> Any:
    pool, rows, columns = sizes("weights", shape, 3)
    if not 1 <= slices <= 64 or rows % slices:
        raise Error(f"weights of {list(shape)} do not hold {slices} slices of one rank, or those are not 1 to 64")
    return kernel(device, dtype, kind="shrink", input=columns, slices=slices, rank=rows // slices, slots=pool).shrink


def lora_shrink(
    x: Tensor, weights: Tensor, slices: int, bounds: Tensor, slots: Tensor, ranks: Tensor, permutation: Tensor
) -> Tensor:
    return _shrink(x.get_device(), x.dtype, weights.shape, slices)(x, weights, (bounds, slots, ranks, permutation))


@functools.cache
def _expand(device: int, dtype: torch.dtype, shape: Size, slices: tuple[int, ...]) -> Any:
    pool, rows, rank = sizes("weights", shape, 3)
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
    n, k = sizes("text_weight", shape, 2)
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
