"""A Granite MoE model in f32, one layer at a time, with the experts left to the caller."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch.nn import functional

#: Takes `[tokens, hidden]`, and the ids and weights of their experts.
Experts = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Granite:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.file = safe_open(folder / "model.safetensors", "pt")
        self.embedding = self.weight("embed_tokens")

    def weight(self, name: str) -> torch.Tensor:
        return self.file.get_tensor(f"model.{name}.weight").float()

    def experts(self, layer: int) -> list[torch.Tensor]:
        """Gate, up and down, each stacked."""
        joined, down = (self.weight(f"layers.{layer}.block_sparse_moe.{name}_linear") for name in ("input", "output"))
        return [part.contiguous() for part in (*joined.chunk(2, 1), down)]

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.embedding[tokens] * self.config["embedding_multiplier"]

    def norm(self, name: str, state: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(state, state.shape[-1:], self.weight(name), self.config["rms_norm_eps"])

    def attend(self, layer: int, state: torch.Tensor) -> torch.Tensor:
        """`state` is `[sequences, positions, hidden]`."""
        size = state.shape[-1] // self.config["num_attention_heads"]
        angles = torch.arange(state.shape[1])[:, None] * self.config["rope_theta"] ** (-torch.arange(0, size, 2) / size)

        def turn(heads: torch.Tensor) -> torch.Tensor:
            turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], -1)

        normed = self.norm(f"layers.{layer}.input_layernorm", state)
        q, k, v, o = (self.weight(f"layers.{layer}.self_attn.{name}_proj") for name in "qkvo")
        q, k, v = (functional.linear(normed, part).unflatten(-1, (-1, size)).transpose(1, 2) for part in (q, k, v))
        mixed = functional.scaled_dot_product_attention(
            turn(q), turn(k), v, is_causal=True, scale=self.config["attention_multiplier"], enable_gqa=True
        )
        return state + self.config["residual_multiplier"] * functional.linear(mixed.transpose(1, 2).flatten(2), o)

    def route(self, layer: int, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The arguments of the layer's `Experts`."""
        normed = self.norm(f"layers.{layer}.post_attention_layernorm", state).flatten(0, 1)
        scores = functional.linear(normed, self.weight(f"layers.{layer}.block_sparse_moe.router.layer"))
        best, ids = scores.topk(self.config["num_experts_per_tok"])
        return normed, ids, best.softmax(-1)

    def add(self, state: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        return state + self.config["residual_multiplier"] * result.view(state.shape)

    def log_probabilities(self, state: torch.Tensor) -> torch.Tensor:
        logits = functional.linear(self.norm("norm", state), self.embedding)
        return (logits / self.config["logits_scaling"]).log_softmax(-1)
