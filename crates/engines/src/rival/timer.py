"""Times layers by the method of the tuner's own timer: see docs/method.md."""

from __future__ import annotations

import dataclasses
import functools
import random
import statistics
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from side import Built, Json, Side

MOST_COPIES = 33
ROUNDS, MOST_ROUNDS, STEADY_SPREAD = 7, 21, 0.01
WARM_UP_BELOW_US, RESTS_ABOVE_US, LONGEST_REST_S = 300, 150, 0.02
# The spread of the experts' log popularity, and how many routings take turns.
SKEW, ROUTINGS = 0.3, 16
# For MXFP4's scales, and for NVFP4's beside a factor of 2^-7.
SCALE_POWERS = {torch.uint8: -2, torch.float8_e4m3fn: 5}


def l2_bytes() -> int:
    return int(torch.cuda.get_device_properties(0).L2_cache_size)


@functools.cache
def evicting() -> Any:
    return torch.zeros(l2_bytes() // 2, dtype=torch.int32, device="cuda")


def numbers(name: str) -> Any:
    return torch.Generator("cuda").manual_seed(zlib.crc32(name.encode()))


def fill(module: Any, layer: Json) -> None:
    """Random weights, the same on each side, that give outputs of about the inputs' size."""
    k, is_packed = layer.get("k") or layer["hidden"], layer.get("packed")
    for name, weight in module.named_parameters():
        data, generator = weight.data, numbers(name)
        if "input_scale" in name:
            data.fill_(2.0**-4)
        elif "g_idx" in name or "shape" in name:
            data.zero_()
        elif "scale_2" in name or "global_scale" in name:
            data.fill_(2.0 ** (-7 if "scale_2" in name else 7))
        elif "scale" in name:
            # Powers of two, which an engine that requantises for DeepGEMM keeps as they are.
            powers = torch.randint(0, 2, data.shape, device="cuda", generator=generator) - k.bit_length() // 2
            powers += SCALE_POWERS.get(data.dtype, -3) if is_packed else -6
            data.copy_(powers + 127 if data.dtype == torch.uint8 else torch.exp2(powers.float()))
        elif data.is_floating_point():
            for part in data.view(-1).split(1 << 26):
                normal = torch.randn(part.shape, device="cuda", dtype=torch.float32, generator=generator)
                part.copy_((64 * normal).clamp(-448, 448) if data.element_size() == 1 else normal * k**-0.5)
        else:
            data.view(-1).view(torch.uint8).random_(generator=generator)
            if is_packed and name.startswith("w2_") and data.element_size() == 1:
                data[..., layer["width"] // 2 :] = 0  # The engine's padding.


def filled(side: Side, layer: Json) -> Built:
    built = side.build(layer)
    fill(built.module, layer)
    with torch.device("cuda"):
        built.module.quant_method.process_weights_after_loading(built.module)
    return built


class Entrant:
    """Enough copies of a layer that each has left L2 before its turn comes again."""

    def __init__(self, side: Side, layer: Json) -> None:
        self.side, self.copies, held = side, list[Built](), 0
        with side.in_force():
            while held < 2.5 * l2_bytes() and len(self.copies) < MOST_COPIES:
                self.copies.append(filled(side, layer))
                held += sum(weight.nbytes for weight in self.copies[-1].module.parameters())

    def on(self, x: Any, routings: list[Any]) -> Runner:
        def call(turn: int) -> Any:
            return self.copies[turn % len(self.copies)].forward(x, routings[turn % len(routings)])

        return Runner(call, len(self.copies), self.side.in_force)


def as_a_server_starts() -> AbstractContextManager[Any]:
    """A server lets FlashInfer time its own tiles. The engines import it at its first use."""
    tuner = sys.modules.get("flashinfer.autotuner")
    return tuner.autotune(True) if tuner else nullcontext()


@dataclasses.dataclass
class Runner:
    """One side of a race: its call for each turn, how many copies those go through, and what must be around them."""

    call: Callable[[int], Any]
    copies: int
    around: Callable[[], AbstractContextManager[Any]]

    def first_output(self) -> Any:
        """Every copy runs once, so that nothing is compiled or allocated for good while a graph is captured."""
        with self.around(), as_a_server_starts():
            for turn in reversed(range(self.copies)):
                output = self.call(turn)
        return output

    def graph(self, turns: int, warm_up: bool) -> Sampler:
        """One sample: empty L2, perhaps one untimed launch, then the launches between two events."""
        graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(True, external=True) for _ in range(2))
        evicting().max()
        with self.around(), torch.cuda.graph(graph):
            evicting().max()
            if warm_up:
                self.call(turns)
            start.record()
            for turn in range(turns):
                self.call(turn)
            end.record()
        return Sampler(graph, start, end, turns)


class Sampler:
    def __init__(self, graph: Any, start: Any, end: Any, turns: int) -> None:
        self.graph, self.start, self.end, self.turns = graph, start, end, turns
        self.samples_us: list[float] = []

    def sample(self) -> float:
        self.graph.replay()
        torch.cuda.synchronize()
        us = 1e3 * float(self.start.elapsed_time(self.end))
        if us > RESTS_ABOVE_US:
            time.sleep(min(1e-6 * us, LONGEST_REST_S))
        self.samples_us.append(us / self.turns)
        return self.samples_us[-1]

    def median(self) -> float:
        return statistics.median(self.samples_us)

    def spread(self) -> float:
        return 1.4826 * statistics.median(abs(us - self.median()) for us in self.samples_us)


def routing(layer: Json, tokens: int, turn: int) -> Any:
    """Router logits whose top-k samples the experts by a popularity of their own."""
    generator, experts = numbers(f"routing {turn}"), layer["experts"] * layer["ranks"]
    waits = torch.empty(tokens, experts, device="cuda").exponential_(generator=generator)
    return SKEW * torch.randn(experts, device="cuda", generator=generator) - waits.log()


def inputs(layer: Json, tokens: int, turns: int, dtype: Any) -> tuple[Any, list[Any]]:
    """The activations, and the router's logits for each turn."""
    x = torch.randn((tokens, layer.get("k") or layer["hidden"]), device="cuda", dtype=dtype, generator=numbers("x"))
    routed = layer["kind"] == "experts"
    return x, [routing(layer, tokens, turn).to(dtype) if routed else None for turn in range(min(turns, ROUTINGS))]


def race(entrants: list[Entrant], layer: Json, tokens: int, turns: int) -> Json:
    x, routings = inputs(layer, tokens, turns, entrants[0].side.dtype)
    runners = [entrant.on(x, routings) for entrant in entrants]
    rival, own = (runner.first_output().float() for runner in runners)
    difference = ((own - rival).norm() / rival.norm().clamp(min=1e-30)).nan_to_num(1e9, 1e9)
    return heat(runners, tokens, turns) | {"difference": float(difference)}


def take_turns(runners: list[Runner], turns: int) -> list[Sampler]:
    for runner in runners:
        runner.first_output()
    short = [runner.graph(1, False).sample() < WARM_UP_BELOW_US for runner in runners]
    samplers = [runner.graph(turns, warm) for runner, warm in zip(runners, short)]
    order = random.Random(0)
    for done in range(MOST_ROUNDS):
        if done >= ROUNDS and all(each.spread() <= STEADY_SPREAD * each.median() for each in samplers):
            break
        for sampler in order.sample(samplers, len(samplers)):
            sampler.sample()
    return samplers


def heat(runners: list[Runner], tokens: int, turns: int) -> Json:
    """The first runner is the rival."""
    rival, own = take_turns(runners, turns)
    return {
        "batch_size": tokens,
        "rival_us": rival.median(),
        "own_us": own.median(),
        "spread_us": max(rival.spread(), own.spread()),
    }
