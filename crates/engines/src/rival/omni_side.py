"""vllm-omni's layers, outside a server."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from side import Json, Side
from vllm.config import VllmConfig
from vllm_side import VllmSide

# The layers' package, by release.
PACKAGES = ("vllm_omni.diffusion.models.bagel.mot", "vllm_omni.diffusion.layers.mot")


def row_layer() -> Any:
    try:
        return importlib.import_module(f"{PACKAGES[0]}.mot_row_parallel_linear").MoTRowParallelLinear
    except ModuleNotFoundError:
        return importlib.import_module(f"{PACKAGES[1]}.mot_row_parallel_linear").MoTRowParallelLinear


class OmniSide(VllmSide):
    """No flag changes the kernel of a MoT layer, so none is read."""

    def __init__(self, model: str, flags: list[str]) -> None:
        Side.__init__(self, model, flags)
        self.config, self.dtype = VllmConfig(), torch.bfloat16

    def offers(self, layer: Json, build: Callable[[], Any]) -> list[Any]:
        from tiletune._plugins.in_omni import offers

        dtype = torch.float16 if layer["fp16"] else torch.bfloat16
        with torch.device("cuda"):
            module = row_layer()(layer["k"], layer["n"], False, params_dtype=dtype)
            for side in (module, module.gen_exp):
                side.weight.data.normal_(std=layer["k"] ** -0.5)
                if layer["fp8"]:
                    side.weight = torch.nn.Parameter((64 * side.weight.data).to(torch.float8_e4m3fn).t(), False)
                    side.weight_scale = torch.full((1,), 1 / 64, dtype=torch.float32)
        return list(offers(module))
