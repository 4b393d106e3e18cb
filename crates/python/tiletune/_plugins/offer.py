"""An engine's layer that a native kernel could serve. The race and the server hook it in the same way."""

from __future__ import annotations

import abc
import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from .._library import Error
from . import say

Function = Callable[..., Any]
# Two right FP8 kernels differ by a few percent, as each rounds the activations its own way.
FP8_TOLERANCE, PLAIN_TOLERANCE = 0.15, 0.02


class Left(Exception):
    """Why a layer stays the engine's."""


class Gate:
    """The batch sizes that go to the native kernel, as spans with both ends included."""

    def __init__(self, spans: Sequence[Sequence[float]] = (), engine: str | None = None) -> None:
        """In a server's gate, which names its `engine`, a call that the kernel refuses is no failure."""
        self.spans, self._engine, self._has_warned = spans, engine, False

    def takes(self, tokens: int) -> bool:
        for least, most in self.spans:
            if least <= tokens <= most:
                return True
        return False

    def refused(self, error: Error) -> None:
        if self._engine is None:
            raise error
        if not self._has_warned:
            say(self._engine, f"calls like this one are left to the engine: {error}")
        self._has_warned = True

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        closed, self.spans = self.spans, [(1, math.inf)]
        try:
            yield
        finally:
            self.spans = closed


class Offer(abc.ABC):
    # The layer's shape and the engine's kernel for it, in words. Together they name what was raced.
    layer: str
    rival: str
    tolerance: float
    # What holds the function that is hooked, and its name there.
    hooked: tuple[Any, str]

    @abc.abstractmethod
    def inputs(self, tokens: int, turns: int) -> list[tuple[Any, ...]]:
        """Seeded arguments of `run`, for up to so many calls that take turns."""

    @abc.abstractmethod
    def run(self, *inputs: Any) -> Tensor:
        """Calls the layer as the engine does, and so through any hook."""

    @abc.abstractmethod
    def hook(self, engine: Function, gate: Gate) -> Function:
        """What stands in for the engine's function."""

    def hooks(self) -> list[tuple[Any, str, Callable[[Function, Gate], Function]]]:
        return [(*self.hooked, self.hook)]

    def take(self, gate: Gate) -> Callable[[], None]:
        """Hooks the layer. The result undoes that."""
        undo = contextlib.ExitStack()
        for holder, name, hook in self.hooks():
            engine = getattr(holder, name)
            if name in vars(holder):
                undo.callback(setattr, holder, name, engine)
            else:
                undo.callback(delattr, holder, name)
            setattr(holder, name, hook(engine, gate))
        return undo.close

    def serve(self, gate: Gate) -> None:
        """Hooks it for good."""
        self.take(gate)

    def for_trial(self) -> Offer:
        """The same layer with weights that are worth trying."""
        return self

    def difference(self, sizes: Sequence[int]) -> float:
        """How far the native kernel's output is from the engine's, relative to that, at the worst of these sizes."""
        gate, worst = Gate(), 0.0
        undo = self.take(gate)
        try:
            for tokens in sizes:
                theirs = self.run(*self.inputs(tokens, 1)[0]).float()
                with gate.opened():
                    ours = self.run(*self.inputs(tokens, 1)[0])
                off = (ours - theirs).norm() / theirs.norm().clamp(min=1e-30)
                worst = max(worst, float(off.nan_to_num(1e9, 1e9)))
        finally:
            undo()
        return worst


def numbers(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def normal(name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(tuple(shape), dtype=dtype, device=device, generator=numbers(name, device))


def named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def holders(module: Any) -> list[Any]:
    """Whatever may have chosen a layer's kernel: its quantisation method, or that method's scheme."""
    method = getattr(module, "quant_method", None)
    return [each for each in (getattr(module, "scheme", None), method) if hasattr(each, "__dict__")]
