"""A decoder layer's norms, each fused with the quantiser of the block-FP8 layer after it, and its MLP's SiLU.

A compiled graph fuses the engine's own norms in ways that a call cannot fall back to. So these are taken at every batch
size or at none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _kernels, ops
from .linear import Linear
from .offer import FP8_TOLERANCE, Function, Gate, Left, Offer, named, normal

# Where a norm leaves the FP8 twin of its output. Any other tensor lacks it, and is quantised as usual.
TWIN = "_tiletune_fp8"
# Those whose forward is the two products and SiLU, and nothing else.
PLAIN_MLPS = ("LlamaMLP", "Qwen2MLP")
# What would make a norm compute something else, or in other types.
NORM_EXTRAS = ("variance_size_override", "fp32_residual", "override_orig_dtype")


def _quantised(x: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    rows, blocks = x.shape[0], -(-columns // _kernels.BLOCK)
    return x.new_empty((rows, columns), dtype=_kernels.FP8), x.new_empty((blocks, rows), dtype=torch.float32)


def _norm_outputs(x: Tensor, residual: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    total = x.new_empty((0 if residual is None else x.shape[0], x.shape[1]))
    return torch.empty_like(x), total, *_quantised(x, x.shape[1])


_LIBRARY = torch.library.Library("tiletune", "FRAGMENT")
_LIBRARY.define("_norm(Tensor x, Tensor? residual, Tensor weight, float epsilon) -> (Tensor, Tensor, Tensor, Tensor)")
_LIBRARY.impl("_norm", lambda *given: _kernels.norm(*given), "CompositeExplicitAutograd")
torch.library.register_fake("tiletune::_norm", _norm_outputs, lib=_LIBRARY)
_LIBRARY.define("_gated(Tensor x, Tensor x_scales, Tensor weight, Tensor scales, ScalarType dtype) -> (Tensor, Tensor)")
_LIBRARY.impl("_gated", lambda *given: _kernels.gated(*given), "CompositeExplicitAutograd")
torch.library.register_fake("tiletune::_gated", lambda x, _, w, *__: _quantised(x, w.shape[0] // 2), lib=_LIBRARY)


def weights_of(module: Any) -> tuple[Tensor, Tensor]:
    scales = getattr(module, "weight_scale_inv", None)
    return module.weight, module.weight_scale if scales is None else scales


class Fused(Offer):
    """A norm, and what takes its output."""

    tolerance = FP8_TOLERANCE

    def __init__(self, norm: Any, first: Linear, what: str) -> None:
        self.norm, self.first, self.dtype, self.rival = norm, first, first.dtype, first.rival
        self.layer = f"RMS norm and block-FP8 {what} in {named(self.dtype)}"
        extras = [name for name in NORM_EXTRAS if getattr(norm, name, None)]
        if type(norm).__name__ != "RMSNorm" or extras or not norm.has_weight or norm.weight.dtype != self.dtype:
            raise Left(f"its {type(norm).__name__} is no plain RMS norm")
        if getattr(first.module, "tp_size", 1) > 1:
            raise Left("between ranks the engine fuses its norms with the all-reduce")

    def inputs(self, tokens: int, turns: int) -> list[tuple[Any, ...]]:
        shape, device = (tokens, self.first.shape[1]), self.norm.weight.device
        return [tuple(normal(name, shape, self.dtype, device) for name in ("x", "residual"))]

    def hooks(self) -> list[tuple[Any, str, Callable[[Function, Gate], Function]]]:
        return [(self.norm, "forward", self.norm_hook), *super().hooks()]

    def norm_hook(self, engine: Function, gate: Gate) -> Function:
        norm, dtype = self.norm, self.dtype

        def forward(x: Tensor, residual: Tensor | None = None, *more: Any, **rest: Any) -> Any:
            given = [x] if residual is None else [x, residual]
            is_plain = all(each.dtype == dtype and each.dim() == 2 and each.is_contiguous() for each in given)
            if not gate.spans or not is_plain or any(each is not None for each in (*more, *rest.values())):
                return engine(x, residual, *more, **rest)
            run = torch.ops.tiletune._norm if is_compiling() else _kernels.norm
            normed, total, values, scales = run(x, residual, norm.weight, norm.variance_epsilon)
            if is_compiling():
                normed = normed.view(normed.shape)  # Dynamo cannot set an attribute of one of several outputs.
            setattr(normed, TWIN, (values, scales.T))
            return normed if residual is None else (normed, total)

        return forward


class Normed(Fused):
    def __init__(self, norm: Any, linear: Linear) -> None:
        super().__init__(norm, linear, f"linear {linear.shape[0]}x{linear.shape[1]}")
        self.hooked = linear.module.quant_method, "apply"

    def run(self, *inputs: Any) -> Tensor:
        return self.first.run(self.norm(*inputs)[0])

    def hook(self, engine: Function, gate: Gate) -> Function:
        dtype = self.dtype

        def apply(layer: Any, x: Tensor, bias: Tensor | None = None, **rest: Any) -> Tensor:
            if rest or not hasattr(x, TWIN):
                return engine(layer, x, bias, **rest)
            values, scales = getattr(x, TWIN)
            output = ops.block_fp8_linear(values, *weights_of(layer), scales, dtype, settled=True)
            return output if bias is None else output + bias

        return apply


class Mlp(Fused):
    def __init__(self, norm: Any, mlp: Any, gate_up: Linear) -> None:
        super().__init__(norm, gate_up, f"MLP {gate_up.shape[0] // 2}x{gate_up.shape[1]}")
        self.mlp, self.hooked = mlp, (mlp, "forward")
        if mlp.gate_up_proj.bias is not None or mlp.down_proj.bias is not None:
            raise Left("its MLP has a bias")

    def run(self, *inputs: Any) -> Tensor:
        return self.mlp(self.norm(*inputs)[0])

    def hook(self, engine: Function, gate: Gate) -> Function:
        mlp, dtype = self.mlp, self.dtype

        def forward(x: Tensor, *more: Any, **rest: Any) -> Tensor:
            if not hasattr(x, TWIN):
                return engine(x, *more, **rest)
            run = torch.ops.tiletune._gated if is_compiling() else _kernels.gated
            values, scales = getattr(x, TWIN)
            values, scales = run(values, scales, *weights_of(mlp.gate_up_proj), dtype)
            return ops.block_fp8_linear(values, *weights_of(mlp.down_proj), scales.T, dtype, settled=True)

        return forward


def offers(layer: Any, offers_of: Callable[[Any], Iterable[Offer]]) -> Iterator[Offer]:
    """Those of a decoder layer, given the engine's way to find a module's."""

    def linear(module: Any) -> Linear | None:
        return next((offer for offer in offers_of(module) if isinstance(offer, Linear)), None)

    children = dict(layer.named_children())
    qkv = getattr(children.get("self_attn"), "qkv_proj", None)
    if "input_layernorm" in children and qkv is not None and (own := linear(qkv)):
        yield Normed(children["input_layernorm"], own)
    mlp = children.get("mlp")
    if "post_attention_layernorm" in children and mlp is not None and type(mlp).__name__ in PLAIN_MLPS:
        if type(mlp.act_fn).__name__ == "SiluAndMul" and linear(mlp.down_proj) and (own := linear(mlp.gate_up_proj)):
            yield Mlp(children["post_attention_layernorm"], mlp, own)
