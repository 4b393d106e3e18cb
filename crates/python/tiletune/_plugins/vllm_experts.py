"""vLLM's experts: in 16 bits or FP8 on its own weights, and in 4 bits on weights that replace them."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.v1.worker.workspace import current_workspace_manager

from .. import _experts
from .._library import Error
from . import vllm_routing
from .experts import Experts, Routed, Shape, in_place
from .offer import Function, Gate, Left
from .packed import Packed

ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2_no_mul": "relu2"}
# The limit, alpha and beta where the model gives none.
GPT_OSS_CLAMP = 7.0, 1.702, 1.0


def borrow(size: int) -> Tensor:
    """The workspace that the engine's own experts use."""
    return current_workspace_manager().get_simultaneous(((size,), torch.uint8))[0]


def shape_of(module: Any, config: Any) -> Shape:
    moe, name = module.moe_config, module.activation.value
    if config.lora_config is not None:
        raise Left("its experts may have adapters")
    if module.apply_router_weight_on_input:
        raise Left("it has its router's weights on the input")
    given = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    shape = Shape(moe.in_dtype, moe.experts_per_token, module.global_num_experts)
    if name.startswith("swigluoai") or (name == "silu" and given[0] is not None):
        usual = GPT_OSS_CLAMP if name != "silu" else (0.0, 1.0, 0.0)
        clamp = tuple(float(usual[at] if own is None else own) for at, own in enumerate(given))
        return shape._replace(activation="clamped_swiglu", clamp=clamp, interleaved=name == "swigluoai")
    if name not in ACTIVATIONS or given != (None,) * 3:
        raise Left(f"it has {name}" + " with a clamp" * (name in ACTIVATIONS))
    return shape._replace(activation=ACTIVATIONS[name])


def first_expert(module: Any, count: int) -> int:
    places = list(range(count)) if module.expert_map is None else module.expert_map.tolist()
    first = places.index(0)
    if places[first : first + count] != list(range(count)):
        raise Left("this rank's experts are not neighbours")
    return first


class Runner(Experts):
    """What the layers of every format share: the runner around them, which routes their tokens."""

    runner: Any
    config: Any

    @abc.abstractmethod
    def native(self, x: Tensor, ids: Tensor | _experts.Logits, weights: Tensor | None = None) -> Tensor: ...

    def routed(self) -> list[Routed]:
        is_taken = vllm_routing.is_plain(self.runner) and self.module.moe_config.hidden_dim == self.hidden
        return [vllm_routing.VllmRouted(self.runner, self, self.config, self.native)] if is_taken else []


class VllmExperts(Runner):
    def __init__(self, runner: Any, kernel: Any, config: Any) -> None:
        self.runner, self.kernel, self.config, self.hooked = runner, kernel, config, (kernel, "apply")
        module = runner.routed_experts
        self.rival, quant = type(kernel.fused_experts).__name__, kernel.fused_experts.quant_config
        shape = shape_of(module, config)
        if "NoDPEP" not in type(kernel.prepare_finalize).__name__:
            raise Left("its tokens travel between ranks")
        if not self.rival.startswith(("Triton", "DeepGemm")):
            raise Left(f"{self.rival} keeps the weights in an order of its own")
        if (quant.is_quantized and not quant.use_fp8_w8a8) or not hasattr(module, "w13_weight"):
            raise Left("it has another quantisation")
        if quant.gemm1_clamp_limit not in (None, *shape.clamp[:1]):
            raise Left("its quantisation has a clamp of its own")
        super().__init__(module, shape, *in_place(module, shape, quant.w1_scale), quant.w1_bias is not None)
        self.expert_map, self.first = module.expert_map, first_expert(module, self.count)

    def run(self, *inputs: Any) -> Tensor:
        with set_forward_context(None, self.config):
            return self.module.forward_modular(*inputs)

    def difference(self, sizes: Sequence[int]) -> float:
        """The largest step is tried too. That grows the workspace for both kernels, before vLLM counts and locks it."""
        return super().difference([*sizes, self.config.scheduler_config.max_num_batched_tokens])

    def native(self, x: Tensor, ids: Tensor | _experts.Logits, weights: Tensor | None = None) -> Tensor:
        module, shape, quant = self.module, self.shape, self.kernel.fused_experts.quant_config
        stored = module.w13_weight, module.w2_weight, quant.w1_scale, quant.w2_scale, self.first, shape.all_experts, 1.0
        extras = quant.w1_bias, quant.w2_bias, shape.activation, shape.clamp
        return _experts.experts(x, ids, weights, *stored, *extras, borrow=borrow)

    def hook(self, engine: Function, gate: Gate) -> Function:
        module, top_k = self.module, self.shape.top_k

        def apply(
            hidden_states: Tensor,
            w1: Tensor,
            w2: Tensor,
            topk_weights: Tensor,
            topk_ids: Tensor,
            *more: Any,
            **rest: Any,
        ) -> Any:
            is_known = not more and rest.get("expert_map") is self.expert_map and topk_ids.shape[1] == top_k
            is_known = is_known and w1 is module.w13_weight and not torch.compiler.is_compiling()
            if is_known and gate.takes(hidden_states.shape[0]):
                try:
                    return self.native(hidden_states, topk_ids.int(), topk_weights)
                except Error as error:
                    gate.refused(error)
            return engine(hidden_states, w1, w2, topk_weights, topk_ids, *more, **rest)

        return apply


class NativeMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """A quantisation method whose weights are ready, and have no padding."""

    supports_internal_mk = skip_forward_padding = has_unpadded_output = True

    def __init__(self, moe: Any, weights: dict[str, Any]) -> None:
        super().__init__(moe)
        self.weights, self.moe_quant_config = weights, FUSED_MOE_UNQUANTIZED_CONFIG

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise Error("4-bit experts that tiletune has repacked cannot be loaded again")

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return self.moe_quant_config

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        routing = topk_ids.int().contiguous(), topk_weights.float().contiguous()
        return _experts.experts(x.contiguous(), *routing, **self.weights, borrow=borrow)


class Either:
    """The engine's quantisation method or, while the gate is open, ours."""

    def __init__(self, engine: Any, native: NativeMethod, gate: Gate) -> None:
        self._engine, self._native, self._gate = engine, native, gate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native if self._gate.spans else self._engine, name)


class VllmPacked(Runner, Packed):
    def __init__(self, runner: Any, config: Any) -> None:
        module, self.runner, self.config = runner.routed_experts, runner, config
        moe, method, self.hooked = module.moe_config, module.quant_method, (module, "quant_method")
        self.rival = getattr(getattr(method, "experts_cls", None), "__name__", type(method).__name__)
        parallel = moe.moe_parallel_config
        if parallel.dp_size > 1 or parallel.use_all2all_kernels or parallel.enable_eplb:
            raise Left("its tokens or its experts travel between ranks")
        self.routes_itself = method.is_monolithic
        if self.routes_itself and (module.routed_scaling_factor != 1 or module.scoring_func != "softmax"):
            raise Left(f"{self.rival} routes its tokens in a way of its own")
        sizes = moe.intermediate_size_per_partition_unpadded, moe.hidden_dim_unpadded
        super().__init__(module, shape_of(module, config), *sizes, moe.has_bias)
        self.first = first_expert(module, self.count)

    def method(self) -> NativeMethod:
        return NativeMethod(self.module.moe_config, self.weights | {"first_expert": self.first})

    def native(self, x: Tensor, ids: Tensor | _experts.Logits, weights: Tensor | None = None) -> Tensor:
        return _experts.experts(x, ids, weights, **self.weights, first_expert=self.first, borrow=borrow)

    def inputs(self, tokens: int, turns: int) -> list[tuple[Any, ...]]:
        return [(*call, self.logits(*call[1:])) for call in super().inputs(tokens, turns)]

    def run(self, *inputs: Any) -> Tensor:
        """As the layer's runner does it. Where the engine's kernel includes the routing, so does our side."""
        (x, weights, ids, logits), module = inputs, self.module
        if not module.quant_method.skip_forward_padding and module.moe_config.hidden_dim > self.hidden:
            x = torch.nn.functional.pad(x, (0, module.moe_config.hidden_dim - self.hidden))
        with set_forward_context(None, self.config):
            module._ensure_moe_quant_config_init()
            if module.quant_method.is_monolithic:
                return module.forward_monolithic(x, logits)[:, : self.hidden]
            if self.routes_itself:
                weights, ids = self.runner.router.select_experts(x, logits)
            return module.forward_modular(x, weights, ids)[:, : self.hidden]

    def hook(self, engine: Any, gate: Gate) -> Any:
        return Either(engine, self.method(), gate)

    def replace_method(self) -> None:
        self.module.quant_method = self.method()

    def serve(self, gate: Gate) -> None:
        super().serve(gate)
        for each in self.routed():
            each.serve(gate)
