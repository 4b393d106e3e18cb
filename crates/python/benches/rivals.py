"""The native kernels beside the best that an engine has. It needs a GPU, the engine, and tiletune's wheel.

    rivals.py w8a8-block --tables tuned 4608x7168 7168x2048
    rivals.py fused-moe --tables tuned --engine vllm --tp-size 8 MODEL
    rivals.py mot --tables tuned 4608x3584

All sides take turns under the tuner's timing method. A cell is microseconds, and the error against float32 torch. A
block-FP8 product is timed alone, beside vLLM's DeepGEMM. Experts are timed from the router's logits to the sum, under
each back end that takes the layer; the engine's Triton kernel reads its files from the same folder. MoT is
vllm-omni's own layer, with and without the plugin, beside one plain product in cuBLAS.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from plain_experts import PlainExperts
from tiletune import _gpu, ops
from tiletune._plugins.offer import Gate, normal

sys.path.append(str(Path(__file__).parents[2] / "engines/src/rival"))
import native
import timer
from worker import Worker

BACK_ENDS = {
    "vllm": ("--moe-backend", "triton deep_gemm flashinfer_cutlass marlin humming"),
    "sglang": ("--moe-runner-backend", "triton deep_gemm flashinfer_cutlass marlin"),
}
SIZES = {
    "w8a8-block": [1, 16, 64, 256, 1024, 4096],
    "fused-moe": [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096],
    "mot": [1026, 2052, 4104, 8208, 16416],
}
# Rates in a microsecond: Hopper's operations, and the nine tenths of the memory's peak that a copy reaches.
OPERATIONS, FP8_OPERATIONS, GPU = 790e6, 1500e6, torch.cuda.get_device_properties(0)
BYTES = 0.9 * 2e-3 * GPU.memory_clock_rate * GPU.memory_bus_width / 8
CHECKED_TOKENS = 8

# The tokens, the floor in microseconds, the sides with ours first, and the first rows of the right output for each.
Cell = tuple[int, float, dict[str, timer.Runner], dict[str, Any]]


def products(shape: str, sizes: list[int]) -> Iterator[Cell]:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
    from vllm.utils.deep_gemm import fp8_gemm_nt

    (n, k), device = map(int, shape.split("x")), torch.device("cuda")
    weight = (64 * normal("w", (n, k), torch.float32, device)).clamp(-448, 448).to(torch.float8_e4m3fn)
    copies = [weight.clone() for _ in range(min(timer.MOST_COPIES, int(2.5 * timer.l2_bytes() / (n * k)) + 1))]
    scales = (1 + torch.rand(-(-n // 128), k // 128, device=device)) / (64 * k**0.5)
    exact = weight.float() * scales.repeat_interleave(128, 0)[:n].repeat_interleave(128, 1)

    def ours(x: Any, x_scales: Any, turn: int) -> Any:
        return ops.block_fp8_linear(x, copies[turn % len(copies)], scales, x_scales, settled=True)

    def theirs(x: Any, x_scales: Any, turn: int) -> Any:
        output = torch.empty(len(x), n, dtype=torch.bfloat16, device=device)
        fp8_gemm_nt((x, x_scales), (copies[turn % len(copies)], scales), output, is_deep_gemm_e8m0_used=False)
        return output

    for tokens in sizes:
        wide = normal("x", (tokens, k), torch.bfloat16, device)
        x = per_token_group_quant_fp8(wide, 128, column_major_scales=True, tma_aligned_scales=True, use_ue8m0=False)
        right = (x[0].float() * x[1].repeat_interleave(128, 1))[:CHECKED_TOKENS] @ exact.T
        calls = {"native": functools.partial(ours, *x), "DeepGEMM": functools.partial(theirs, *x)}
        sides = {name: timer.Runner(call, len(copies), contextlib.nullcontext) for name, call in calls.items()}
        floor = max((n * k + tokens * (k + 2 * n)) / BYTES, 2 * tokens * n * k / FP8_OPERATIONS)
        yield tokens, floor, sides, dict.fromkeys(sides, right)


def mot_layers(shape: str, sizes: list[int]) -> Iterator[Cell]:
    (n, k), worker, gate = map(int, shape.split("x")), Worker(), Gate()
    worker.open("vllm-omni", "", [])
    with worker.untouched.in_force():
        offers: list[Any] = [
            offer
            for _, offer in native.copies(
                worker.untouched, {"kind": "mot", "n": n, "k": k, "fp16": False, "fp8": False}
            )
        ]
        for offer in offers:
            offer.take(gate)
        weights = [offer.weights() for offer in offers]

        def plain(x: Any, turn: int) -> Any:
            return x @ weights[turn % len(weights)][1].T

        for tokens in sizes:
            [(x, text_rows, _)] = inputs = offers[0].inputs(tokens, 1)
            text, vae = (x[:CHECKED_TOKENS].float() @ weight.float().T for weight in weights[0])
            right = torch.where(torch.isin(torch.arange(len(text), device="cuda"), text_rows)[:, None], text, vae)
            layer, nothing = functools.partial(native.call, offers, inputs), contextlib.nullcontext
            calls: dict[str, tuple[Any, Any]] = {
                "native": (layer, gate.opened),
                "Triton": (layer, nothing),
                "cuBLAS": (functools.partial(plain, x), nothing),
            }
            sides = {name: timer.Runner(call, len(offers), around) for name, (call, around) in calls.items()}
            yield tokens, 2 * tokens * n * k / OPERATIONS, sides, {"native": right, "Triton": right, "cuBLAS": vae}


def planned_layer(model: str, tp_size: int) -> dict[str, Any]:
    command = f"tiletune plan fused-moe --engine native --json --tp-size {tp_size} --model".split() + [model]
    shape = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["tasks"][0]["shape"]
    layer = {name: shape.get(name) for name in ("top_k", "hidden", "width", "gated", "activation")}
    layer |= {"kind": "experts", "experts": shape["E"], "ranks": 1, "bias": shape.get("bias", False)}
    return layer | {"quantised": bool(shape["dtype"]), "packed": shape["dtype"] not in (None, "fp8_w8a8")}


class Hooked(timer.Entrant):
    """The engine's layer with the native kernel in it. As in a server, that replaces no router but a softmax."""

    def __init__(self, side: Any, layer: dict[str, Any]) -> None:
        self.side, self.copies = side, []
        scoring = json.loads(Path(side.model, "config.json").read_text()).get("scoring_func", "softmax")
        with side.in_force():
            for built, offer in native.copies(side, layer):
                if scoring != "softmax":
                    mock.patch.object(offer, "routed", list).start()
                offer.take(Gate([(1, float("inf"))]))
                self.copies.append(built)


def experts(tp_size: int, engine: str, back_ends: list[str], model: str, sizes: list[int]) -> Iterator[Cell]:
    layer, flag, entrants = planned_layer(model, tp_size), BACK_ENDS[engine][0], dict[str, timer.Entrant]()
    for name in ["default", *back_ends]:
        worker = Worker()
        try:
            worker.open(engine, model, [] if name == "default" else [flag, name])
            entrant = timer.Entrant(worker.untouched, layer)
            entrant.on(*timer.inputs(layer, 1, 1, entrant.side.dtype)).first_output()
            entrants.setdefault(entrant.copies[0].kernel["name"], entrant)
            if "native" not in entrants:
                entrants = {"native": Hooked(entrant.side, layer)} | entrants
        except Exception as error:
            print(f"- {name}: {' '.join(str(error).split())[:200]}\n")
        torch.cuda.empty_cache()
    if "native" not in entrants:
        raise SystemExit("the plugin took this layer under no back end")
    plain = {name: PlainExperts(entrant.side, layer) for name, entrant in entrants.items()}
    for tokens in sizes:
        x, routings = timer.inputs(layer, tokens, timer.ROUTINGS, entrants["native"].side.dtype)
        busy = statistics.mean(len(logits.topk(layer["top_k"]).indices.unique()) for logits in routings)
        operations = 2 * tokens * layer["top_k"] * (2 + layer["gated"]) * layer["width"] * layer["hidden"]
        rate = FP8_OPERATIONS if layer["quantised"] and not layer["packed"] else OPERATIONS
        floor = max((busy * plain["native"].expert_bytes + 2 * x.nbytes) / BYTES, operations / rate)
        right = {name: own(x[:CHECKED_TOKENS], routings[0][:CHECKED_TOKENS]) for name, own in plain.items()}
        yield tokens, floor, {name: entrant.on(x, routings) for name, entrant in entrants.items()}, right


def race(title: str, cells: Iterator[Cell]) -> dict[int, float]:
    """Prints a table, and gives the lead over the best other side at each size."""
    print(f"### {title}\n")
    leads: dict[int, float] = {}
    for tokens, floor, sides, right in cells:
        if not leads:
            print(f"| Tokens | {' | '.join(sides)} | Lead | Share of floor |\n|{'---|' * (len(sides) + 3)}")
        outputs = {name: side.first_output()[:CHECKED_TOKENS].float() for name, side in sides.items()}
        errors = [float((outputs[name] - right[name]).norm() / right[name].norm()) for name in sides]
        turns = max(1, min(timer.MOST_COPIES - 1, round(800 / floor)))
        times = [sampler.median() for sampler in timer.take_turns(list(sides.values()), turns)]
        leads[tokens] = min(times[1:]) / times[0]
        columns = " | ".join(f"{us:.1f} ({error:.4f})" for us, error in zip(times, errors))
        print(f"| {tokens} | {columns} | {leads[tokens]:.3f} | {floor / times[0]:.0%} |", flush=True)
    print()
    return leads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=SIZES)
    parser.add_argument("cases", nargs="+", help="shapes as NxK, or models")
    parser.add_argument("--tables", required=True, help="a save folder")
    parser.add_argument("--engine", choices=BACK_ENDS, default="vllm")
    parser.add_argument("--back-ends", type=lambda text: text.split(","), help="beside the default [default: all]")
    parser.add_argument("--tp-size", type=int, default=1)
    parser.add_argument("--batch-size", type=lambda text: list(map(int, text.split(","))))
    given = parser.parse_args()
    sizes = given.batch_size or SIZES[given.family]
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = os.environ["SGLANG_MOE_CONFIG_DIR"] = _gpu.folders.tables = given.tables
    of_experts = functools.partial(
        experts, given.tp_size, given.engine, given.back_ends or BACK_ENDS[given.engine][1].split()
    )
    cells: dict[str, Callable[[str, list[int]], Iterator[Cell]]] = {
        "w8a8-block": products,
        "fused-moe": of_experts,
        "mot": mot_layers,
    }
    leads = [race(case, cells[given.family](case, sizes)) for case in given.cases]
    print("| Tokens | Lead by geometric mean | Least |\n|---|---|---|")
    rows: dict[object, list[float]] = {size: [own[size] for own in leads] for size in sizes}
    for name, row in (rows | {"All": [lead for own in leads for lead in own.values()]}).items():
        print(f"| {name} | {statistics.geometric_mean(row):.3f} | {min(row):.3f} |")


if __name__ == "__main__":
    main()
