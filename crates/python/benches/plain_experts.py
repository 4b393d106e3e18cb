"""An engine's expert layer in float32 torch, decoded from the weights that the timer gives it."""

from __future__ import annotations

from typing import Any

import torch
from tiletune._plugins import packed
from torch import Tensor
from torch.nn import functional

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def nibbles(words: Tensor, order: str = "rows") -> Tensor:
    """Along the last axis."""
    eight = words.contiguous().view(torch.int32)[..., None] >> torch.arange(0, 32, 4, device=words.device) & 15
    return (eight[..., AWQ_PLACES] if order == "awq" else eight).flatten(-2)


def four_bit(module: Any, product: str, expert: int) -> Tensor:
    stored, order = packed.read(module, product)
    values, scales, zeros = stored.values[expert], stored.scales[expert], stored.zero_points
    whole = nibbles(values, order).T if order == "awq" else nibbles(values if order == "rows" else values.T)
    scales = scales if order == "rows" else scales.T
    groups = whole.unflatten(1, (scales.shape[1], -1))
    if scales.element_size() == 2:
        points = (
            8 if zeros is None else nibbles(zeros[expert].T if order == "rows" else zeros[expert], order).T[..., None]
        )
        return ((groups - points) * scales.float()[..., None]).flatten(1)
    sizes = (
        torch.exp2(scales.view(torch.uint8).float() - 127)
        if stored.factors is None
        else scales.float() * stored.factors[expert, 0]
    )
    return (sizes.new_tensor(E2M1)[groups] * sizes[..., None]).flatten(1)


class PlainExperts:
    def __init__(self, side: Any, layer: dict[str, Any]) -> None:
        import timer

        with side.in_force():
            self.module, self.layer = side.build(layer).module, layer
            timer.fill(self.module, layer)
        bits = 4.25 if layer["packed"] else 8 if layer["quantised"] else 16
        self.expert_bytes = (2 + layer["gated"]) * layer["width"] * layer["hidden"] * bits / 8

    def product(self, name: str, expert: int, x: Tensor) -> Tensor:
        if self.layer["packed"]:
            weight = four_bit(self.module, name, expert)
        else:
            weight = getattr(self.module, f"{name}_weight")[expert].float()
            if self.layer["quantised"]:
                scales = getattr(self.module, f"{name}_weight_scale_inv")[expert]
                weight *= scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
        output = weight[:, : len(x)] @ x
        bias = packed.array_of(self.module, name, "bias", "weight_bias")
        return output + bias[expert] if self.layer["bias"] else output

    def activate(self, both: Tensor) -> Tensor:
        if self.layer["activation"] == "swigluoai":
            gate, up = both[::2].clamp(max=7), both[1::2].clamp(-7, 7)
            return gate * torch.sigmoid(1.702 * gate) * (up + 1)
        if self.layer["activation"] not in (None, "silu"):
            raise SystemExit(f"there is no reference for {self.layer['activation']}")
        gate, up = both.chunk(2)
        return functional.silu(gate) * up

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        output, (best, ids) = torch.zeros_like(x, dtype=torch.float32), logits.float().topk(self.layer["top_k"])
        for token, (weights, own) in enumerate(zip(best.softmax(-1), ids.tolist())):
            for weight, expert in zip(weights, own):
                activated = self.activate(self.product("w13", expert, x[token].float()))
                output[token] += weight * self.product("w2", expert, activated)[: x.shape[1]]
        return output
