"""The host's time for one call of each operator, beside torch's own product. It needs a GPU.

The launches are queued behind a kernel that only waits, so no call waits for the GPU.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from tiletune import ops

CALLS, ROUNDS, TOKENS = 100, 21, 16


def microseconds(call: Callable[..., Any], *arguments: Any) -> float:
    def once() -> float:
        torch.cuda.synchronize()
        torch.cuda._sleep(20_000_000)
        start = time.perf_counter()
        for _ in range(CALLS):
            call(*arguments)
        return 1e6 * (time.perf_counter() - start) / CALLS

    call(*arguments)
    return statistics.median(once() for _ in range(ROUNDS))


def main() -> None:
    def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Any:
        return torch.randn(shape, device="cuda").to(dtype)

    def words(*values: int) -> Any:
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    x, weight, fp8, floats = random(TOKENS, 1024), random(576, 1024), torch.float8_e4m3fn, torch.float32
    batch, rows = (words(0, TOKENS), words(0), words(16), words(*range(TOKENS))), torch.arange(TOKENS, device="cuda")
    routing = words(0, 1).repeat(TOKENS, 1), random(TOKENS, 2, dtype=floats)
    calls = {
        "block_fp8_linear": (x, weight.to(fp8), random(5, 8, dtype=floats)),
        "experts": (x, *routing, random(2, 256, 1024), random(2, 1024, 128)),
        "lora_shrink": (x, random(1, 16, 1024), 1, *batch),
        "lora_expand": (x, random(TOKENS, 16), random(1, 1024, 16), [1024], random(1, dtype=floats), *batch),
        "mot_linear": (x, rows[:2], rows[2:], weight, weight),
    }
    calls["block_fp8_linear, FP8"] = (x.to(fp8), *calls["block_fp8_linear"][1:], random(8, TOKENS, dtype=floats).T)
    print("microseconds a call    tiletune.ops  torch.ops.tiletune")
    for name, arguments in calls.items():
        functions = (getattr(owner, name.partition(",")[0]) for owner in (ops, torch.ops.tiletune))
        direct, dispatched = (microseconds(function, *arguments) for function in functions)
        print(f"{name:22} {direct:12.1f} {dispatched:19.1f}")
    print(f"{'torch linear':22} {microseconds(torch.nn.functional.linear, x, weight):12.1f}")
    print(f"{'torch add':22} {microseconds(torch.add, x, x):12.1f}")


if __name__ == "__main__":
    main()
