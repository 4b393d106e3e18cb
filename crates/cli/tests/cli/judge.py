"""Asks an engine's own lookup functions which entries they take from a save folder.

    judge.py PACKAGE < questions.json

The functions are lifted from the engine's source and run among stubs, so neither it nor torch is imported. A question
gives the facts that a server would have, never a file name. Its answer is one entry for each batch size, or null
where the engine finds no file.
"""

from __future__ import annotations

import ast
import builtins
import functools
import importlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

Json = dict[str, Any]
Lookup = Callable[[int], Any]
# Files move between releases, so each is found by its name and a function in it.
SOURCES = {
    "vllm fused-moe": ("fused_moe.py", "get_moe_configs"),
    "vllm dtype": ("config.py", "_get_config_dtype_str"),
    "vllm w8a8-block": ("fp8_utils.py", "get_w8a8_block_fp8_configs"),
    "vllm vllm-lora": ("utils.py", "get_lora_op_configs"),
    "vllm device": ("platform_utils.py", "get_device_name_as_file_name"),
    "sglang fused-moe": ("fused_moe_triton_config.py", "get_moe_configs"),
    "sglang w8a8-block": ("fp8_kernel.py", "get_w8a8_block_fp8_configs"),
    "sglang lora-csgmv": ("lora_tuning_config.py", "get_lora_configs"),
    "vllm_omni mot": ("mot_gemm.py", "get_best_mot_config"),
}


class Module(dict[str, Any]):
    """The globals of an engine's file, each defined on first use: lifted if the file has it, else a stub."""

    def __init__(self, path: Path, given: Json) -> None:
        super().__init__()
        self.given, self.nodes = given, dict[str, ast.stmt]()
        for node in parse(path):
            if isinstance(node, ast.FunctionDef):
                self.nodes[node.name] = node
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                self.nodes[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = node

    def __missing__(self, name: str) -> Any:
        if name in self.nodes and name not in ("logger", "_is_cuda"):
            module = ast.Module([self.nodes[name]], [])
            exec(compile(module, name, "exec"), self)  # It inherits this file's postponed annotations.
        elif name in self.given:
            self[name] = self.given[name]
        elif name in sys.stdlib_module_names:
            self[name] = importlib.import_module(name)
        else:
            self[name] = getattr(builtins, name, MagicMock(name=name))
        return self[name]


@functools.cache
def parse(path: Path) -> list[ast.stmt]:
    return ast.parse(path.read_text("utf-8")).body


@functools.cache
def find(package: Path, part: str) -> Path:
    name, function = SOURCES[f"{package.name} {part}"]
    [path] = [path for path in package.rglob(name) if f"def {function}(" in path.read_text("utf-8")]
    return path


class Engine:
    """A server on the question's device, whose variables point at the save folder."""

    def __init__(self, package: Path, question: Json) -> None:
        self.package, self.name = package, package.name
        device, self.folder = question["device"], question["folder"]
        for variable in ("VLLM_TUNED_CONFIG_FOLDER", "SGLANG_MOE_CONFIG_DIR", "SGLANG_LORA_CONFIG_DIR"):
            os.environ[variable] = self.folder
        imported, torch, runtime = MagicMock(), MagicMock(), MagicMock(enable_deterministic_inference=False)
        imported.get_config.return_value = imported.get_config_lookup.return_value = None
        imported.current_platform.get_device_name.return_value = torch.cuda.get_device_name.return_value = device
        for module in ("vllm.platforms", "vllm.model_executor.layers.fused_moe"):
            sys.modules[module] = imported
        sys.modules["sglang.srt.layers.moe.moe_runner.triton_utils"] = imported
        torch._dynamo.is_compiling.return_value = False
        runtime.deterministic = runtime
        envs = MagicMock(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=self.folder)
        envs.SGLANG_LORA_CONFIG_DIR.get.return_value = self.folder
        self.given: Json = {
            "__file__": str(Path(question["stand_in"], "ops", "module.py")),
            "cache": functools.cache,
            "torch": torch,
            "next_power_of_2": lambda size: 1 << (size - 1).bit_length(),
            "triton": MagicMock(__version__=question["triton"]),
            "envs": envs,
            "current_platform": imported.current_platform,
            "Path": Path,
            "get_device_name": lambda: device,
            "get_exec": lambda: runtime,
            "get_global_server_args": lambda: runtime,
        }
        if self.name == "vllm":
            self.given["get_device_name_as_file_name"] = self.module("device")["get_device_name_as_file_name"]

    def module(self, part: str) -> Module:
        return Module(find(self.package, part), self.given)


def nearest(configs: dict[int, Any] | None) -> Lookup:
    """The rule that the launchers have inline, where there is no function to lift."""
    return lambda m: configs[min(configs, key=lambda key: abs(key - m))] if configs else None


def fused_moe(engine: Engine, shape: Json) -> Lookup:
    module, vllm, scheme = engine.module("fused-moe"), engine.name == "vllm", shape["scheme"]
    module["get_default_config"] = lambda *_: None
    name_dtype = engine.module("dtype")["_get_config_dtype_str"] if vllm else module["get_config_dtype_str"]
    named = scheme and not (vllm and scheme == "int8_w8a8")
    dtype = name_dtype("bfloat16", **({f"use_{scheme}": True} if named else {}))
    w2 = (shape["E"], 1, shape["width"] // (2 if scheme == "int4_w4a16" else 1))
    arguments, block = (w2, w2, 1, dtype), shape["block_shape"]
    optimal = module["try_get_optimal_moe_config"]
    if vllm and shape["down"]:
        return nearest(module["get_moe_configs"](shape["E"], shape["width"], dtype, 128, 128, down_moe=True))
    if vllm:
        return lambda m: optimal(*arguments, m, block)
    options = {"block_shape": block, "per_channel_quant": shape["per_channel"]}
    if shape["down"]:
        return lambda m: optimal(*arguments, m, **options, return_down_config=True)[1][0]
    return lambda m: optimal(*arguments, m, **options)


def w8a8_block(engine: Engine, shape: Json) -> Lookup:
    # These files have no variable, so the save folder takes the place of the package's.
    configs = Path(engine.given["__file__"]).with_name("configs")
    configs.parent.mkdir(parents=True, exist_ok=True)
    configs.unlink(missing_ok=True)
    configs.symlink_to(engine.folder)
    load = engine.module("w8a8-block")["get_w8a8_block_fp8_configs"]
    return nearest(load(shape["N"], shape["K"], *shape["block_shape"]))


def lora_csgmv(engine: Engine, shape: Json) -> Lookup:
    module, sizes = engine.module("lora-csgmv"), (shape["K"], shape["R"], shape["S"])
    found = module["get_lora_configs"](shape["kernel"], *sizes)
    return lambda chunk: found and module[f"get_lora_{shape['kernel']}_config"](*sizes, chunk)


def vllm_lora(engine: Engine, shape: Json) -> Lookup:
    kernel, configs = shape["kernel"], engine.module("vllm-lora")["get_lora_op_configs"]
    if "E" in shape:
        name, slices = "fused_moe_lora_" + kernel.replace("-", "_"), 2 if kernel.startswith("w13") else 1
        return lambda m: configs(name, shape["max_loras"], m, shape["hidden"], shape["R"], slices, None, shape["width"])
    hidden, rank = (shape["K"], shape["N"]) if kernel == "shrink" else (shape["N"], shape["K"])
    adds = None if kernel == "shrink" else True
    return lambda m: configs(kernel, shape["max_loras"] + 1, m, hidden, rank, shape["S"], adds)


def mot(engine: Engine, shape: Json) -> Lookup:
    best = engine.module("mot")["get_best_mot_config"]

    def lookup(m: int) -> Any:
        key, config = best(m, shape["N"], shape["K"], shape["dtype"])
        return config if key > 0 else None

    return lookup


def answer(package: Path, question: Json) -> list[Any]:
    family = {"fused-moe": fused_moe, "w8a8-block": w8a8_block, "lora-csgmv": lora_csgmv, "mot": mot}
    lookup = (family | {"vllm-lora": vllm_lora})[question["family"]](Engine(package, question), question["shape"])
    return [lookup(m) for m in question["batch_sizes"]]


if __name__ == "__main__":
    json.dump([answer(Path(sys.argv[1]), question) for question in json.load(sys.stdin)], sys.stdout)
