"""Times PyTorch's vendor libraries as tiletune times a kernel.

A sample is one graph: a read that empties L2, an untimed call if the kernel is short, and then `turns` calls between
two event nodes, each on another copy of the weights. Each line of input asks for one sample.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

Call = Callable[[int], object]

torch.set_default_device("cuda")
L2_BYTES = torch.cuda.get_device_properties(0).L2_cache_size
WARM_UP_BELOW_US = 300
RESTS_ABOVE_MS = 0.15
evicting = torch.zeros(2 * L2_BYTES // 4)


def copies(weights: torch.Tensor) -> list[torch.Tensor]:
    return [weights.clone() for _ in range(min(33, -(-5 * L2_BYTES // 2 // weights.nbytes)))]


def scaled_mm(m: int, n: int, k: int) -> Call:
    a, b = torch.randn(m, k).to(torch.float8_e4m3fn), copies(torch.randn(n, k).to(torch.float8_e4m3fn))
    a_scales = (torch.rand(k // 128, m) + 0.5).T
    b_scales = copies((torch.rand(-(-n // 128), k // 128) + 0.5) / k**0.5)
    out = torch.empty(m, n, dtype=torch.bfloat16)

    def call(turn: int) -> object:
        weights, scales = b[turn % len(b)].T, b_scales[turn % len(b_scales)].T
        return torch._scaled_mm(a, weights, a_scales, scales, out_dtype=torch.bfloat16, out=out)

    return call


def mm(m: int, n: int, k: int) -> Call:
    a, b = torch.randn(m, k).bfloat16(), copies((torch.randn(n, k) / k**0.5).bfloat16())
    out = torch.empty(m, n, dtype=torch.bfloat16)
    return lambda turn: torch.mm(a, b[turn % len(b)].T, out=out)


def grouped_mm(m: int, experts: int, top_k: int, hidden: int, width: int, skew: float) -> Call:
    """An expert layer's two products on rows that are already sorted, with routings drawn as the tuner's are."""
    torch.manual_seed(m)

    def ends() -> torch.Tensor:
        chosen = torch.multinomial((skew * torch.randn(experts)).exp().expand(m, -1), top_k)
        return torch.bincount(chosen.flatten(), minlength=experts).cumsum(0).int()

    def operands(n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        weights = torch.randn(experts, n, k, dtype=torch.bfloat16) / k**0.5
        return torch.randn(m * top_k, k, dtype=torch.bfloat16), weights.transpose(1, 2)

    routings = [ends() for _ in range(16 if m <= 128 else 2)]
    products = [operands(2 * width, hidden), operands(hidden, width)]
    return lambda turn: [torch._grouped_mm(a, b, routings[turn % len(routings)]) for a, b in products]


CALLS: dict[str, Callable[..., Call]] = {"scaled_mm": scaled_mm, "mm": mm, "grouped_mm": grouped_mm}


def timer(call: Call, turns: int, warm_up: bool) -> Callable[[], float]:
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        evicting.sum()
        if warm_up:
            call(turns)
        start.record()
        for turn in range(turns):
            call(turn)
        end.record()

    def sample() -> float:
        graph.replay()
        torch.cuda.synchronize()
        milliseconds = float(start.elapsed_time(end))
        if milliseconds > RESTS_ABOVE_MS:
            time.sleep(milliseconds / 1e3)
        return 1e3 * milliseconds / turns

    return sample


def sampler(call: str, turns: int, **sizes: Any) -> Callable[[], float | None]:
    """Like our worker, it makes one lone launch ahead of each sample."""
    try:
        launch = CALLS[call](**sizes)
        launch(0)
    except (RuntimeError, ValueError):
        return lambda: None
    lone = timer(launch, 1, False)
    timed = timer(launch, turns, lone() < WARM_UP_BELOW_US)
    return lambda: (lone(), timed(), launch)[1]  # The graphs need the tensors that `launch` holds.


def main() -> None:
    samplers: dict[str, Callable[[], float | None]] = {}
    for line in sys.stdin:
        if line not in samplers:
            samplers = {line: sampler(**json.loads(line))}
        print(json.dumps(samplers[line]()), flush=True)


main()
