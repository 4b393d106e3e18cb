"""SGLang's layers, outside a server."""

from __future__ import annotations

import contextlib
import functools
import inspect
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed.parallel_state import init_distributed_environment, initialize_model_parallel
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.model_loader.loader import _get_quantization_config
from sglang.srt.server_args import prepare_server_args
from side import EXPERTS, Built, Json, Side, holders

# The adapters that a server keeps on the GPU by default.
USUAL_POOL = 8
ACTIVATIONS: dict[str, Json] = {
    "relu2": {"activation": "relu2", "is_gated": False},
    "gelu_tanh": {"activation": "gelu"},
    "clamped silu": {"swiglu_limit": 10},
    "swigluoai": {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0},
}


@functools.cache
def start_one_rank() -> None:
    torch.cuda.set_device(0)
    with tempfile.TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()


class SglangSide(Side):
    norm, silu = RMSNorm, SiluAndMul

    def __init__(self, model: str, flags: list[str]) -> None:
        super().__init__(model, flags)
        self.arguments = prepare_server_args(["--model-path", model, *flags])
        with self.configured():
            config = ModelConfig.from_server_args(self.arguments)
            self.dtype, self.quantization = config.dtype, _get_quantization_config(config, LoadConfig())

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        ranks = getattr(runtime_context, "SpawnRanks", None)
        runtime_context.publish(self.arguments, role="scheduler", **({"ranks": ranks(0, gpu_id=0)} if ranks else {}))
        for initialize in (initialize_moe_config, initialize_fp8_gemm_config):
            # Before 1.0 they are given the arguments.
            initialize(*[self.arguments][: len(inspect.signature(initialize).parameters)])
        start_one_rank()
        yield

    def linear(self, n: int, k: int, prefix: str) -> Built:
        layer = ReplicatedLinear(k, n, False, params_dtype=self.dtype, quant_config=self.quantization, prefix=prefix)
        chosen = dict(holders(layer))
        function = chosen["w8a8_block_fp8_linear"]
        name = getattr(function, "func", function).__name__.split("_w8a8")[0].replace("deepgemm", "deep_gemm")
        if chosen.get("use_marlin"):
            name = "marlin"
        elif name == "deep_gemm" and (n % 64 or k % 128 or self.dtype != torch.bfloat16):
            name = "triton"  # DeepGEMM's function hands these on.
        kernel = {"name": name, "reads_file": name == "triton"}
        return Built(layer, kernel, lambda x, _: layer.quant_method.apply(layer, x))

    def experts(
        self, experts: int, ranks: int, top_k: int, hidden: int, width: int, activation: str, bias: bool
    ) -> Built:
        with runtime_context.get_parallel().override(moe_ep_size=ranks, moe_ep_rank=0):
            layer = FusedMoE(
                num_experts=experts * ranks,
                hidden_size=hidden,
                intermediate_size=width,
                layer_id=2,
                top_k=top_k,
                params_dtype=self.dtype,
                quant_config=self.quantization,
                prefix=EXPERTS.format(2),
                with_bias=bias,
                inplace=False,
                **ACTIVATIONS.get(activation, {"activation": activation}),
            )
        choose = TopK(top_k, layer_id=2, quant_config=self.quantization)
        runner = dict(holders(layer)).get("runner")
        name = runner.runner_backend.value if runner else type(getattr(layer, "scheme", layer.quant_method)).__name__
        name = "marlin" if "Marlin" in name else name

        def forward(x: Any, logits: Any) -> Any:
            # Some kernels free their input, so they get a view of their own.
            return layer(x.view(x.shape), choose(x, logits))

        def packed_offers() -> Any:
            from tiletune._plugins import in_sglang

            return in_sglang.packed_offers(layer)

        return Built(layer, {"name": name, "reads_file": name == "triton"}, forward, packed_offers, (layer, choose))

    def offers(self, layer: Json, build: Callable[[], Any]) -> list[Any]:
        from tiletune._plugins.in_sglang import offers
        from tiletune._plugins.lora import Lora

        if layer["kind"] == "experts":
            module, router = build()
            return list(offers(module, self.dtype, router))
        if layer["kind"] != "lora":
            return list(offers(build(), self.dtype))
        slices, rank = layer["slices"], layer["rank"]
        shape = (sum(slices), rank) if layer["expands"] else (len(slices) * rank, layer["input"])
        pool = torch.empty(USUAL_POOL, *shape, dtype=self.dtype, device="cuda")
        return [Lora(layer["expands"], pool, slices, layer["chunk_size"]).for_trial()]
