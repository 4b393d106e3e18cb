"""Who makes the choices in SGLang's expert layer. The engine and the kernel are stand-ins that say what ran."""

import collections
import dataclasses
import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from tiletune import _experts
from tiletune._library import Error
from tiletune._plugins.offer import Gate

Chosen = collections.namedtuple("Chosen", "topk_weights topk_ids router_logits")
Batch = collections.namedtuple("Batch", "hidden_states topk_output")
MODULES = {
    "eplb.expert_distribution": {"get_global_expert_distribution_recorder": type("RecorderNoop", (), {})},
    "layers.moe.token_dispatcher.standard": {"StandardCombineInput": SimpleNamespace, "StandardDispatchOutput": Batch},
    "layers.moe.topk": {"StandardTopKOutput": Chosen},
    "layers.moe.utils": {"get_moe_a2a_backend": None},
    "model_executor.runner_backend_utils.tc_piecewise_cuda_graph": {"is_in_tc_piecewise_cuda_graph": bool},
    "state_capturer.routed_experts": {"get_global_experts_capturer": lambda: None},
}


@dataclasses.dataclass
class RouterConfig:
    top_k: int
    renormalize: bool = True
    correction_bias: torch.Tensor | None = None


@pytest.fixture
def rig(monkeypatch):
    def choose(x, logits, **_):
        ran.append("their router")
        return Chosen(*logits.topk(2), logits)

    def theirs(batch, stored, config):
        ran.append(f"their experts on {list(batch.topk_output.topk_ids.shape)}")

    def ours(x, ids, *_, **__):
        if not x.is_contiguous():
            raise Error("x must be contiguous")
        ran.append("ours on logits" if isinstance(ids, _experts.Logits) else "ours on ids")

    def hooked(config=None, ranks=1):
        module = torch.nn.Linear(1, 1)
        module.w13_weight, module.moe_ep_size = torch.empty(4, 16, 8), ranks
        module.num_fused_shared_experts, module.reduce_results = 0, False
        router = SimpleNamespace(forward=choose, topk_config=config or RouterConfig(2))
        runner = SimpleNamespace(fused_func=theirs, runner_backend=SimpleNamespace(value="triton"), lora_enabled=False)
        runner.config = SimpleNamespace(routed_scaling_factor=None, inplace=False)
        plugin.SglangExperts(module, runner, torch.float32, router).serve(Gate([(1, 4)], "sglang"))
        stored = SimpleNamespace(**dict.fromkeys(plugin.WEIGHT_FIELDS))

        def layer(x, **rest):
            ran.clear()
            runner.fused_func(Batch(x, router.forward(x, torch.randn(len(x), 4), **rest)), stored, runner.config)
            return ran

        return layer

    ran, stand_ins = [], {f"sglang.srt.{name}": SimpleNamespace(**own) for name, own in MODULES.items()}
    with mock.patch.dict(sys.modules, stand_ins):
        plugin = importlib.import_module("tiletune._plugins.sglang_experts")
        monkeypatch.setattr(plugin, "shape_of", lambda _, dtype: plugin.Shape(dtype, 2, 4))
        monkeypatch.setattr(_experts, "experts", ours)
        yield SimpleNamespace(hooked=hooked, routing=plugin.sglang_routing)


def test_our_kernel_chooses_at_the_sizes_that_it_takes_and_a_refusal_gives_both_steps_back(rig):
    layer = rig.hooked()
    assert layer(torch.empty(4, 8)) == ["ours on logits"]
    assert layer(torch.empty(5, 8)) == ["their router", "their experts on [5, 2]"]
    assert layer(torch.empty(8, 3).T) == ["their router", "their experts on [3, 2]"]
    assert layer(torch.empty(4, 8), num_token_non_padded=2) == ["their router", "ours on ids"]


@pytest.mark.parametrize(
    "change",
    [{"config": RouterConfig(2, renormalize=False)}, {"config": RouterConfig(2, True, torch.ones(4))}, {"ranks": 2}],
)
def test_a_router_that_does_more_stays_the_engines(rig, change):
    assert rig.hooked(**change)(torch.empty(4, 8)) == ["their router", "ours on ids"]


@pytest.mark.parametrize(
    "watcher",
    ["get_global_experts_capturer", "get_global_expert_distribution_recorder", "is_in_tc_piecewise_cuda_graph"],
)
def test_choices_that_something_else_reads_are_made_by_the_engine(rig, watcher, monkeypatch):
    layer = rig.hooked()
    monkeypatch.setattr(rig.routing, watcher, object)
    assert layer(torch.empty(4, 8)) == ["their router", "ours on ids"]
