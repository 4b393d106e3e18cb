"""Runs vLLM's own LoRA launchers on CPU tensors, and prints what they hand to their kernels.

usage: launcher.py PACKAGE < cases.json
"""

import ast
import functools
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch


def lift(folder, name, given):
    """Runs a file without its imports from outside the standard library, and gives its globals."""
    body = []
    for node in ast.parse((folder / name).read_text()).body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            if (getattr(node, "module", None) or node.names[0].name) not in sys.stdlib_module_names:
                given = {alias.asname or alias.name: MagicMock() for alias in node.names} | given
                continue
        if not isinstance(node, ast.Try):
            body.append(node)
    exec(compile(ast.Module(body, []), name, "exec"), given)
    return given


class Kernel:
    """Stands in for a jit function, and notes its launch."""

    def __init__(self, launches, function):
        self.launches, self.names = launches, function.__code__.co_varnames[: function.__code__.co_argcount]

    def __getitem__(self, grid):
        return lambda *placed, **named: self.launches.append({"grid": grid, **dict(zip(self.names, placed)), **named})


def shown(value):
    if not isinstance(value, torch.Tensor):
        return value
    return {
        "dtype": str(value.dtype).removeprefix("torch."),
        "values": [] if value.is_floating_point() else value.tolist(),
    }


def launch(folder, case):
    launches, platform = [], MagicMock()
    platform.is_device_capability.return_value = True
    given = {
        "__name__": __name__,
        "torch": torch,
        "triton": MagicMock(jit=functools.partial(Kernel, launches), cdiv=lambda a, b: -(-a // b)),
        "envs": MagicMock(
            VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None, VLLM_LORA_ENABLE_DUAL_STREAM=False
        ),
        "current_platform": platform,
        "async_tensor_h2d": lambda values, dtype, device: torch.tensor(values, dtype=dtype),
    }
    utils = lift(folder, "utils.py", given)
    if case["entry"]:
        utils["get_lora_op_configs"] = lambda *_, **__: case["entry"]
    kernel, rank, adapters, mapping = case["kernel"], case["rank"], case["adapters"], case["mapping"]
    launcher = lift(folder, f"lora_{kernel}_op.py", utils)[f"_lora_{kernel}"]
    meta = lift(folder, "lora_kernel_metadata.py", given)["LoRAKernelMeta"].make(adapters, len(mapping), "cpu")
    meta.prepare_tensors(torch.tensor(mapping))

    empty = functools.partial(torch.empty, dtype=torch.bfloat16)
    narrow, lists = torch.empty(len(case["slices"]), len(mapping), rank), meta.meta_args(len(mapping), False)
    if kernel == "shrink":
        weights = [empty(adapters, 1, rank, case["input"]) for _ in case["slices"]]
        launcher(empty(len(mapping), case["input"]), weights, narrow, *lists, 1.0)
    else:
        weights = [empty(adapters, 1, width, rank) for width in case["slices"]]
        launcher(narrow, weights, empty(len(mapping), sum(case["slices"])), *lists, add_inputs=case["adds"])
    [found] = launches
    return {name: shown(value) for name, value in found.items()}


if __name__ == "__main__":
    json.dump([launch(Path(sys.argv[1], "lora/ops/triton_ops"), case) for case in json.load(sys.stdin)], sys.stdout)
