"""The CPU expert layer, on torch tensors.

>>> checkpoint = Checkpoint("Qwen3-30B-A3B-Q4_K_M.gguf")
>>> layers = [checkpoint.load(number) for number in checkpoint.layers]
>>> output = layers[0](hidden_states, topk_ids, topk_weights)
"""

from __future__ import annotations

import ctypes
import functools
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Union

import torch

from . import _library
from ._library import Error

__all__ = ["Checkpoint", "ClampedSwiglu", "Error", "Layer", "Options", "Pool"]

_Path = Union[str, "os.PathLike[str]"]
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Pool:
    """Threads and scratch memory for a model's layers to share.

    `threads` counts the caller, and is by default all that the process may use. `across_nodes` spreads them, and each
    layer's weights, over the NUMA nodes.
    """

    def __init__(self, threads: int | None = None, *, across_nodes: bool = False) -> None:
        if threads is not None and not 1 <= threads <= 1024:
            raise Error(f"threads is {threads}, but must be from 1 to 1024")
        self._handle = _library.make(self, "pool", threads or 0, across_nodes)


@functools.cache
def _default_pool() -> Pool:
    return Pool()


@dataclass(frozen=True)
class ClampedSwiglu:
    """`g * sigmoid(alpha * g) * (u + offset)`, with the gate capped at `limit` and up held within it. As in gpt-oss."""

    alpha: float = 1.702
    limit: float = 7.0
    offset: float = 1.0


@dataclass(frozen=True)
class Options:
    """The less common choices for a layer."""

    #: By default, one pool of all threads for the whole process.
    pool: Pool | None = None
    #: The most tokens to size scratch memory for. Longer calls work in chunks.
    max_len: int = 4096
    #: Slot `p` holds stored expert `expert_map[p]`, and ids name slots.
    expert_map: Sequence[int] | None = None
    #: Slots that live elsewhere. They take no memory, and ids that name them are skipped.
    skipped: Sequence[int] = ()


_DEFAULTS = Options()


def _check(name: str, tensor: torch.Tensor, types: Sequence[torch.dtype], sizes: Sequence[int]) -> torch.Tensor:
    """The tensor, or a copy of it whose elements lie in order."""
    if tensor.device.type != "cpu":
        raise Error(f"{name} is on {tensor.device}, but must be on the CPU")
    if tensor.dtype not in types:
        raise Error(f"{name} is {tensor.dtype}, but must be {' or '.join(map(str, types))}")
    if tuple(tensor.shape) != tuple(sizes):
        raise Error(f"{name} has sizes {list(tensor.shape)}, but must have {list(sizes)}")
    return tensor.contiguous() if tensor.data_ptr() % tensor.element_size() == 0 else tensor.contiguous().clone()


class Layer:
    """One Mixture-of-Experts layer. Get one from `from_tensors`, `open` or `Checkpoint.load`."""

    def __init__(self, options: Options, checkpoint: int | None, saved: bytes | None, **request: Any) -> None:
        pool = options.pool or _default_pool()
        request.update(max_len=options.max_len, skipped=[int(slot) for slot in options.skipped])
        request["expert_map"] = None if options.expert_map is None else [int(index) for index in options.expert_map]
        self._handle = _library.make(self, "layer", pool._handle, json.dumps(request).encode(), checkpoint, saved)
        self.experts, self.hidden, self.intermediate, self.top_k = _library.numbers()

    @staticmethod
    def from_tensors(
        gate: torch.Tensor | None,
        up: torch.Tensor,
        down: torch.Tensor,
        top_k: int,
        quant: str = "int8",
        *,
        activation: Literal["silu", "gelu", "gelu-tanh", "relu-squared"] | ClampedSwiglu = "silu",
        biases: tuple[torch.Tensor | None, torch.Tensor, torch.Tensor] | None = None,
        options: Options = _DEFAULTS,
    ) -> Layer:
        """Quantises `gate` and `up`, `[experts, intermediate, hidden]`, and `down`, `[experts, hidden, intermediate]`.

        `relu-squared` has no gate. `biases` are those of gate, up and down, each `[experts, rows]`.
        """
        if up.dim() != 3:
            raise Error(f"up has sizes {list(up.shape)}, but must have three: experts, intermediate and hidden")
        count, width, hidden = up.shape
        stored = range(count) if options.expert_map is None else [int(index) for index in options.expert_map]
        if not all(0 <= index < count for index in stored):
            raise Error(f"expert_map names an expert outside the {count} that there are")
        names = ("gate", "up", "down", "the gate's bias", "up's bias", "down's bias")
        sizes = ((width, hidden), (width, hidden), (hidden, width), (width,), (width,), (hidden,))
        parts = [gate, up, down, *(None if bias is None else bias.float() for bias in biases or (None,) * 3)]
        _check("up", up[:0], _FLOATS, (0, width, hidden))
        for name, part, size in zip(names, parts, sizes):
            if part is not None and tuple(part.shape) != (count, *size):
                raise Error(f"{name} has sizes {list(part.shape)}, but must have {[count, *size]}")

        named = {"clamped-swiglu": asdict(activation)} if isinstance(activation, ClampedSwiglu) else activation
        shape = [len(stored), hidden, width, top_k]
        layer = Layer(options, None, None, sizes=shape, quant=quant, activation=named, biases=biases is not None)
        types = [up.dtype] * 3 + [torch.float32] * 3
        for index in set(stored):
            own = [
                None if part is None else _check(name, part[index], [kind], size)
                for name, part, kind, size in zip(names, parts, types, sizes)
            ]
            addresses = (ctypes.c_size_t * 6)(*(0 if part is None else part.data_ptr() for part in own))
            _library.run("load_expert", layer._handle, index, _FLOATS.index(up.dtype), addresses)
        return layer

    @staticmethod
    def open(file: _Path, options: Options = _DEFAULTS) -> Layer:
        """Maps and verifies a file that `save` wrote. Nothing may rewrite it in place while the layer lasts."""
        return Layer(options, None, os.fsencode(file))

    def save(self, file: _Path) -> None:
        """Writes the packed experts to a file, in one step."""
        _library.run("save", self._handle, os.fsencode(file))

    def load_tuned(self, folder: _Path) -> bool:
        """Takes this layer's table from a save folder of `tiletune tune cpu-moe`. False if it has none."""
        return bool(_library.run("load_tuned", self._handle, os.fsencode(folder)))

    def __call__(self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The weighted sum of each token's experts, with the type and sizes of `hidden`.

        `hidden` is `[..., hidden]` in bf16, f16 or f32. `ids`, in int64 or int32, and `weights` are `[..., top_k]`.
        """
        tokens = hidden.shape[:-1]
        hidden = _check("hidden", hidden, _FLOATS, (*tokens, self.hidden))
        ids = _check("ids", ids, (torch.int64, torch.int32), (*tokens, self.top_k))
        weights = _check("weights", weights, _FLOATS, ids.shape).float()
        output = torch.empty(hidden.shape, dtype=hidden.dtype, device="cpu")
        _library.run("forward", self._call(tokens.numel(), hidden, ids, weights, output))
        return output

    def _call(self, tokens: int, *tensors: torch.Tensor) -> _library.Call:
        """For the input, ids, weights and output, which must outlive it."""
        addresses = (tensor.data_ptr() for tensor in tensors)
        kinds = _FLOATS.index(tensors[0].dtype), tensors[1].dtype == torch.int64
        return _library.Call(self._handle, tokens, *addresses, *kinds)


class Checkpoint:
    """A GGUF file, or a folder of safetensors files with their `config.json`."""

    def __init__(self, path: _Path) -> None:
        self._handle = _library.make(self, "checkpoint", os.fsencode(path))
        #: The numbers of the layers that have routed experts.
        self.layers = _library.numbers()

    def load(self, layer: int, quant: str | None = None, options: Options = _DEFAULTS) -> Layer:
        """With no `quant`, 4-bit weights keep their values where their format allows, and all others become int8."""
        return Layer(options, self._handle, None, layer=layer, quant=quant)
