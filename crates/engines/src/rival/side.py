"""What the worker needs of an engine that is set up under one set of flags."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch

Json = dict[str, Any]
# A quantisation config may leave some modules alone, so each of these is tried until one is quantised.
LINEARS = [f"model.layers.{at}.{name}" for at in (2, 5) for name in ("mlp.down_proj", "self_attn.o_proj")]
EXPERTS = "model.layers.{}.mlp.experts"


@dataclasses.dataclass
class Built:
    """One of the engine's layers, before its weights are loaded."""

    module: Any
    kernel: Json
    # From activations and router logits to the output.
    forward: Callable[[Any, Any], Any]
    # The plugin's offers for it as 4-bit experts.
    packed_offers: Callable[[], Iterable[Any]] = list
    # For experts, what the plugin looks at: the module with its router.
    runner: Any = None


class Side(abc.ABC):
    dtype: Any
    # The engine's classes of the RMS norm, which takes its width, and of SiLU with its gate.
    norm: Callable[[int], Any]
    silu: Callable[[], Any]

    def __init__(self, model: str, flags: list[str]) -> None:
        self.model, self.flags = model, flags
        # The entries that stand in for the main file and the `_down` file.
        self.tables: tuple[Json, Json | None] | None = None
        self.was_read = False

    @abc.abstractmethod
    def configured(self) -> contextlib.AbstractContextManager[Any]:
        """Makes this side's flags the engine's current ones."""

    @abc.abstractmethod
    def linear(self, n: int, k: int, prefix: str) -> Built: ...

    @abc.abstractmethod
    def experts(
        self, experts: int, ranks: int, top_k: int, hidden: int, width: int, activation: str, bias: bool
    ) -> Built:
        """The first rank's `experts`, of as many on each of `ranks`."""

    @abc.abstractmethod
    def offers(self, layer: Json, build: Callable[[], Any]) -> list[Any]:
        """What the plugin makes of a new copy of a layer. `build` gives the engine's module, with random weights."""

    def build(self, layer: Json) -> Built:
        with torch.device("cuda"):
            if layer["kind"] == "experts":
                sizes = {name: layer[name] for name in ("experts", "ranks", "top_k", "hidden", "width")}
                activation = layer.get("activation") or ("silu" if layer["gated"] else "relu2")
                return self.experts(**sizes, activation=activation, bias=layer.get("bias", False))
            for prefix in LINEARS:
                built = self.linear(layer["n"], layer["k"], prefix)
                if any(weight.dtype == torch.float8_e4m3fn for weight in built.module.parameters()):
                    return built
        raise LookupError("the engine does not load this model's linear layers as FP8")

    def look_up(self, *_: Any, down_moe: bool = False, **__: Any) -> dict[int, Json] | None:
        self.was_read = True
        table = self.tables[down_moe] if self.tables else None
        return {int(size): dict(entry) for size, entry in table.items()} if table else None

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.configured())
            stack.enter_context(torch.no_grad())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.dtype)
            # The lookups move between releases, and the block-FP8 one reads only the engine's own package.
            for name, module in list(sys.modules.items()) if self.tables else []:
                for lookup in ("get_moe_configs", "get_w8a8_block_fp8_configs"):
                    if name.startswith(("vllm.", "sglang.")) and lookup in getattr(module, "__dict__", {}):
                        stack.enter_context(mock.patch.object(module, lookup, self.look_up))
            yield


def holders(module: Any) -> Iterator[Any]:
    """The attributes of whatever chose a layer's kernel: its quantisation method, or that method's scheme."""
    for holder in (getattr(module, "scheme", None), module.quant_method):
        yield from getattr(holder, "__dict__", {}).items()
