"""The parts of a decoder layer that the plugin fuses, from the engine's own layers and under its models' names."""

from __future__ import annotations

from typing import Any

import torch
from side import Json, Side
from timer import filled


class LlamaMLP(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, side: Side, width: int, k: int) -> None:
        super().__init__()
        self.gate_up_proj, self.act_fn, self.down_proj = linear(side, 2 * width, k), side.silu(), linear(side, k, width)

    def forward(self, x: Any) -> Any:
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0]))[0]


def linear(side: Side, n: int, k: int) -> Any:
    return filled(side, {"kind": "linear", "n": n, "k": k}).module


def build(side: Side, layer: Json) -> Any:
    if layer["kind"] not in ("normed", "mlp"):
        return filled(side, layer).module
    with torch.device("cuda"):
        norm = side.norm(layer["k"])
    if layer["kind"] == "mlp":
        mlp = LlamaMLP(side, layer["width"], layer["k"])
        return torch.nn.ModuleDict({"post_attention_layernorm": norm, "mlp": mlp})
    attention = torch.nn.ModuleDict({"qkv_proj": linear(side, layer["n"], layer["k"])})
    return torch.nn.ModuleDict({"input_layernorm": norm, "self_attn": attention})
