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


def jit(launches, function=None, **_):
    return Kernel(launches, function) if function else functools.partial(Kernel, launches)


def shown(value, whole=True):
    if not isinstance(value, torch.Tensor):
        return value
    return {
        "dtype": str(value.dtype).removeprefix("torch."),
        "values": value.tolist() if whole and not value.is_floating_point() else [],
    }


def stand_ins(launches):
    platform, triton = MagicMock(), MagicMock(jit=functools.partial(jit, launches), cdiv=lambda a, b: -(-a // b))
    platform.is_device_capability.return_value, platform.is_xpu.return_value = True, False
    platform.num_compute_units.return_value = 132
    triton.next_power_of_2, triton.heuristics = lambda n: 1 << (n - 1).bit_length(), lambda _: lambda kernel: kernel
    off = dict.fromkeys(("VLLM_BATCH_INVARIANT", "VLLM_LORA_ENABLE_DUAL_STREAM", "VLLM_LORA_DISABLE_PDL"), False)
    return {
        "__name__": __name__,
        "torch": torch,
        "triton": triton,
        "envs": MagicMock(VLLM_TUNED_CONFIG_FOLDER=None, **off),
        "current_platform": platform,
        "async_tensor_h2d": lambda values, dtype, device: torch.tensor(values, dtype=dtype),
        "get_max_shared_memory_bytes": lambda _: 227 << 10,
        "tensor_model_parallel_all_gather": lambda part: torch.cat([part, part], -1),
        "tensor_model_parallel_all_reduce": lambda part: part,
    }


def method(file, name, given):
    tree = ast.parse(file.read_text())
    [node] = (node for node in ast.walk(tree) if getattr(node, "name", None) == name)
    exec(compile(ast.Module([node], []), name, "exec"), given)
    return given[name]


def launch_experts(folder, case):
    """Both products' launches, from the sorting on."""
    launches, descriptor = [], MagicMock()
    descriptor.TensorDescriptor.from_tensor = lambda tensor, block: {"shape": list(tensor.shape), "block": block}
    sys.modules["triton.tools.tensor_descriptor"] = descriptor
    given = stand_ins(launches)
    fused = lift(folder, "fused_moe_lora_op.py", lift(folder, "utils.py", given))["_fused_moe_lora"]
    punica, given = (
        folder.parents[1] / "punica_wrapper/punica_gpu.py",
        given | {"fused_moe_lora": fused, "ops": MagicMock()},
    )
    align, add = (method(punica, name, given) for name in ("moe_lora_align_block_size", "add_lora_fused_moe"))

    (own, every), tokens, top_k, adapters, rank = (
        case[key] for key in ("experts", "tokens", "top_k", "adapters", "rank")
    )
    words, empty = (
        functools.partial(torch.zeros, dtype=torch.int32),
        functools.partial(torch.empty, dtype=torch.bfloat16),
    )
    meta = lift(folder, "lora_kernel_metadata.py", given)["LoRAKernelMeta"].make(adapters, tokens, "cpu")
    meta.prepare_tensors(words(tokens))
    wrapper = MagicMock(token_mapping_meta=meta)
    wrapper.lora_config.specialize_active_lora = False
    wrapper._moe_meta_args = lambda *_: [meta.meta_args(tokens, False)[at] for at in (0, 4, 5, 6)]
    shards, entries, flags = case["shards"] or 1, iter(case["entries"]), words(adapters + 1)
    is_sparse = not case["shards"] and own == every and tokens * top_k * 8 <= own * adapters
    place = words(every) if own < every else None
    block_m = case["entries"][0]["BLOCK_SIZE_M"]
    _, pairs, experts, ends = align(
        wrapper, words(tokens, top_k), tokens, block_m, own, adapters, flags, place, False, is_sparse
    )
    lists = [None, experts, None] if is_sparse else [pairs.view(adapters, -1), experts.view(adapters, -1), ends]
    for rows, k, narrow, n, slices, is_weighted in [
        (tokens, case["hidden"], rank // shards, case["width"], 1 + case["gated"], False),
        (tokens * top_k, case["width"], rank, case["hidden"] // shards, 1, True),
    ]:
        a, b = ([empty(adapters, own, *shape) for _ in range(slices)] for shape in ((narrow, k), (n, rank)))
        add(
            *(wrapper, empty(tokens, top_k, slices * n), empty(rows, k), a, b, torch.empty(tokens, top_k), *lists),
            *(narrow, top_k, next(entries), next(entries), flags, is_weighted),
            fully_sharded=bool(case["shards"]),
            add_inputs=case["adds"],
        )
    for found in launches:
        found["grid"] = found["grid"](found) if callable(found["grid"]) else found["grid"]
    return [{name: shown(value, False) for name, value in found.items()} for found in launches]


def launch(folder, case):
    if "experts" in case:
        return launch_experts(folder, case)
    launches = []
    given = stand_ins(launches)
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
