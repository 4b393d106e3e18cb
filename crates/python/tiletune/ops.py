"""tiletune's GPU kernels on torch tensors. Each but `pack_experts` is also a custom operator in `torch.ops.tiletune`.

They run on the current stream of their tensors' device, in a CUDA graph and under `torch.compile`. None has a gradient.
A shape's first call compiles and loads its kernels, so it must come before a graph is captured. Tiles come from the
save folder that `TILETUNE_DIR` names, else from the project's own tables, else from the cost model.

Tensors are contiguous, start at multiples of 16 bytes, and lie on one device. Activations are bfloat16 or float16, FP8
is `torch.float8_e4m3fn`, and scales are float32. Anything else raises `Error` with the reason. What a list of rows or
segments holds is on the device, and is not checked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _experts, _kernels
from ._experts import Stored
from ._library import Error

__all__ = ["Error", "Stored", "block_fp8_linear", "experts", "lora_expand", "lora_shrink", "mot_linear", "pack_experts"]


def block_fp8_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    x_scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
    settled: bool = False,
) -> Tensor:
    """`x @ weight.T`, for `x` of `[..., K]` and an FP8 `weight` of `[N, K]` with a scale for each 128 by 128 block.

    A 16-bit `x` is quantised by groups of 128 columns. An FP8 one comes with `x_scales` of `[tokens, ceil(K / 128)]`,
    in any strides, and gives an output of `dtype`, by default bfloat16. With `settled`, no kernel that may still be
    running writes `weight`, which then starts to load sooner.
    """
    run = torch.ops.tiletune.block_fp8_linear if is_compiling() else _kernels.block_fp8_linear
    return run(x, weight, scales, x_scales, dtype, settled)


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
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    clamp: Sequence[float] = (),
    packing: str = "",
) -> Tensor:
    """`factor` times each token's weighted sum of `down(silu(gate(x)) * up(x))` over its experts.

    `x` is `[tokens, H]`; `ids` (int32) and `weights` (float32) are `[tokens, top_k]`. `gate_up` is `[E, 2 * N, H]`,
    gate rows first, and `down` is `[E, H, N]`. They have the type of `x`, or are FP8 with a scale for each expert, each
    row, or each 128 by 128 block. Under expert parallelism they are the E experts from `first_expert` on, of
    `all_experts`. An id that is none of them, such as -1, adds nothing.

    The biases have the type of `x`, and a value for each row of their weights. In place of "silu", `activation` may be
    "gelu", "gelu_tanh", "relu2", for which `gate_up` has only N rows, or "clamped_swiglu". That takes `clamp` of
    `(limit, alpha, beta)`: `g * sigmoid(alpha * g) * (u + beta)`, with `g = min(gate, limit)` and
    `u = up.clamp(-limit, limit)`. For 4-bit weights, `gate_up`, `down` and `packing` are what `pack_experts` gave.
    """
    run: Callable[..., Tensor] = torch.ops.tiletune.experts if is_compiling() else _experts.experts
    # Unpacking a tuple into the call would take a twentieth of its time.
    return run(
        x, ids, weights, gate_up, down, gate_up_scales, down_scales, first_expert, all_experts, factor,
        gate_up_bias, down_bias, activation, clamp, packing,
    )  # fmt: skip


def pack_experts(
    gate_up: Stored, down: Stored, dtype: torch.dtype, order: str = "rows", interleaved: bool = False
) -> tuple[Tensor, Tensor, str]:
    """Copies 4-bit experts into the order that `experts` reads for activations of `dtype`. Do not store the result.

    The scales' type tells the format: uint8 or E8M0 for MXFP4; e4m3 for NVFP4, with float32 `factors` of `[E, 2]` for
    gate and up and `[E, 1]` otherwise; `dtype` for int4, with int32 `zero_points` or none. For N rows of K columns in G
    groups, each array is `[E, ...]` and then:

        order   values, in int32   scales   zero_points
        rows    [N, K / 8]         [N, G]   [N / 8, G]    FP4, whose values may be bytes, and compressed-tensors
        gptq    [K / 8, N]         [G, N]   [G, N / 8]
        awq     [K, N / 8]         [G, N]   [G, N / 8]

    With `interleaved`, gate and up rows alternate, as in gpt-oss. A bias still has the gate's values first.
    """
    return _experts.pack(Stored(*gate_up), Stored(*down), dtype, order, interleaved)


def lora_shrink(
    x: Tensor, weights: Tensor, slices: int, bounds: Tensor, slots: Tensor, ranks: Tensor, permutation: Tensor
) -> Tensor:
    """`x` of `[tokens, K]` times each token's adapter in `weights` of `[pool, slices * R, K]`.

    The batch is SGLang's, in int32: segment `i` has the rows `permutation[bounds[i]:bounds[i + 1]]` and the adapter
    `slots[i]`, whose rank is in `ranks`. One adapter's segments are neighbours. A row of the `[tokens, slices * R]`
    output has `slices` parts of its adapter's rank, and then values with no meaning.
    """
    run = torch.ops.tiletune.lora_shrink if is_compiling() else _kernels.lora_shrink
    return run(x, weights, slices, bounds, slots, ranks, permutation)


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
    """Adds `lora_shrink`'s result `x`, times each token's adapter and its scaling, to `output`.

    `slices` are the widths of the fused projections, and `weights` is `[pool, sum(slices), R]`. The rows of `output`
    may lie any multiple of 8 elements apart.
    """
    run = torch.ops.tiletune.lora_expand if is_compiling() else _kernels.lora_expand
    run(output, x, weights, slices, scalings, bounds, slots, ranks, permutation)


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
    """Each row of `x`, `[tokens, K]`, times the `[N, K]` weight of its side, plus that side's bias.

    The two int64 lists name each row once between them. The weights have the type of `x`, or are FP8 or int8 with one
    scale, or one for each of their rows. With FP8 weights, `x` is quantised by rows.
    """
    run = torch.ops.tiletune.mot_linear if is_compiling() else _kernels.mot_linear
    return run(x, text_rows, vae_rows, text_weight, vae_weight, text_bias, vae_bias, text_scales, vae_scales)


def _linear_output(
    x: Tensor, weight: Tensor, _scales: Tensor, x_scales: Any = None, dtype: Any = None, *_: Any
) -> Tensor:
    usual = x.dtype if x_scales is None else torch.bfloat16
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype or usual)


_LIBRARY = torch.library.Library("tiletune", "FRAGMENT")
_SEGMENTS = "Tensor bounds, Tensor slots, Tensor ranks, Tensor permutation"


def _define(name: str, schema: str, output: Callable[..., Any]) -> None:
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, getattr(_experts if name == "experts" else _kernels, name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tiletune::{name}", output, lib=_LIBRARY)


_define(
    "block_fp8_linear",
    "(Tensor x, Tensor weight, Tensor scales, Tensor? x_scales=None, ScalarType? dtype=None, bool settled=False)"
    " -> Tensor",
    _linear_output,
)
_define(
    "experts",
    "(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_scales=None,"
    " Tensor? down_scales=None, int first_expert=0, int all_experts=0, float factor=1.0, Tensor? gate_up_bias=None,"
    ' Tensor? down_bias=None, str activation="silu", float[] clamp=[], str packing="") -> Tensor',
    lambda x, *_: torch.empty_like(x),
)
_define(
    "lora_shrink",
    f"(Tensor x, Tensor weights, int slices, {_SEGMENTS}) -> Tensor",
    lambda x, weights, *_: x.new_empty((x.shape[0], weights.shape[1])),
)
_define(
    "lora_expand",
    f"(Tensor(a!) output, Tensor x, Tensor weights, int[] slices, Tensor scalings, {_SEGMENTS}) -> ()",
    lambda *_: None,
)
_define(
    "mot_linear",
    "(Tensor x, Tensor text_rows, Tensor vae_rows, Tensor text_weight, Tensor vae_weight, Tensor? text_bias=None,"
    " Tensor? vae_bias=None, Tensor? text_scales=None, Tensor? vae_scales=None) -> Tensor",
    lambda x, _text, _vae, weight, *_: x.new_empty((x.shape[0], weight.shape[0])),
)
