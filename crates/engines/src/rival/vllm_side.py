"""vLLM's layers, outside a server."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from side import EXPERTS, Built, Json, Side, holders
from vllm.config import set_current_vllm_config
from vllm.distributed.parallel_state import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe import layer as moe
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.workspace import init_workspace_manager

# vLLM refuses two expert layers of one name.
LAYERS = itertools.count(2)
ACTIVATIONS: dict[str, Json] = {"relu2": {"activation": "relu2_no_mul"}, "clamped silu": {"swiglu_limit": 10.0}}


@functools.cache
def start_one_rank() -> None:
    torch.cuda.set_device(0)
    with tempfile.TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
    init_workspace_manager(torch.device("cuda", 0))


class VllmSide(Side):
    norm, silu = RMSNorm, SiluAndMul

    def __init__(self, model: str, flags: list[str]) -> None:
        super().__init__(model, flags)
        # In eager mode vLLM takes its own quantisers, as a compiled server does for block FP8.
        words = ["--model", model, *flags, "--enforce-eager", "--skip-tokenizer-init"]
        arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words)
        self.config = EngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
        self.dtype = self.config.model_config.dtype

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        with set_current_vllm_config(self.config):
            start_one_rank()
            self.config.kernel_config.ir_op_priority.set_default()  # Without it, a norm is a dozen torch kernels.
            with set_forward_context(None, self.config):
                yield

    def linear(self, n: int, k: int, prefix: str) -> Built:
        quantization = self.config.quant_config
        layer = ReplicatedLinear(k, n, bias=False, params_dtype=self.dtype, quant_config=quantization, prefix=prefix)
        chosen = (value for name, value in holders(layer) if name.endswith("_linear") and value is not None)
        name = type(next(chosen, layer.quant_method)).__name__
        kernel = {"name": name, "reads_file": name.startswith("Triton")}
        return Built(layer, kernel, lambda x, _: layer.quant_method.apply(layer, x))

    def experts(
        self, experts: int, ranks: int, top_k: int, hidden: int, width: int, activation: str, bias: bool
    ) -> Built:
        prefix = EXPERTS.format(next(LAYERS))
        runner = (getattr(moe, "FusedMoEFactory", None) or moe.FusedMoE)(
            num_experts=experts * ranks,
            top_k=top_k,
            hidden_size=hidden,
            intermediate_size=width,
            params_dtype=self.dtype,
            quant_config=self.config.quant_config,
            tp_size=ranks,
            prefix=prefix,
            has_bias=bias,
            **ACTIVATIONS.get(activation, {"activation": activation}),
        )
        # The config would keep every layer's weights alive.
        self.config.compilation_config.static_forward_context.pop(prefix, None)
        layer = runner.routed_experts
        chosen = (value.value for name, value in holders(layer) if "backend" in name and isinstance(value, enum.Enum))
        method = type(layer.quant_method).__name__
        name = next(chosen, "TRITON" if "WNA16" in method and "Marlin" not in method else method)

        def forward(x: Any, logits: Any) -> Any:
            layer._ensure_moe_quant_config_init()
            return runner._apply_quant_method(runner._maybe_pad_hidden_states(None, x)[0], logits, None)[1][:, :hidden]

        def packed_offers() -> Any:
            from tiletune._plugins import in_vllm

            return in_vllm.packed_offers(runner, self.config)

        return Built(layer, {"name": name, "reads_file": name == "TRITON"}, forward, packed_offers, runner)

    def offers(self, layer: Json, build: Callable[[], Any]) -> list[Any]:
        from tiletune._plugins.in_vllm import offers

        module = build()
        if layer["kind"] == "experts":
            module.routed_experts._ensure_moe_quant_config_init()
        return list(offers(module, self.config))
