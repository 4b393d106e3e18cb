"""How a plugin follows the record. The engine and the native kernel are stand-ins that say which of them ran."""

import hashlib
import json
from types import SimpleNamespace

import pytest
import torch
from tiletune import _kernels
from tiletune._library import Error
from tiletune._plugins import choices
from tiletune._plugins.linear import Linear
from tiletune._plugins.offer import Left

SETTING = {"engine": "vllm", "release": "1.2", "device": "H100", "tiletune": "1.2"}
RAN = []


def product(x, weight):
    return (x.float() @ weight.float().T).to(x.dtype)


class Method:
    def multiply(self, x, weight, scales, x_scales):
        RAN.append("engine")
        return product(x, weight)

    def apply(self, layer, x):
        return self.multiply(x, layer.weight, layer.scales, None)


class Layer(torch.nn.Module):
    def __init__(self, n):
        super().__init__()
        self.weight, self.scales = torch.randn(n, 128).to(torch.float8_e4m3fn), torch.ones(1, 1)
        self.quant_method = Method()

    def forward(self, x):
        return self.quant_method.apply(self, x) + 1


class Hooked(Linear):
    def __init__(self, module):
        super().__init__(module, torch.bfloat16, "Theirs")
        self.hooked = module.quant_method, "multiply"

    def hook(self, engine, gate):
        return self.chooser(engine, gate)


def offers(module):
    if len(module.weight) == 8:
        raise Left("it has a twist")
    return [Hooked(module)]


@pytest.fixture
def rig(tmp_path, monkeypatch, capsys):
    def native(x, weight, *_):
        if not x.is_contiguous():
            raise Error("x must be contiguous")
        RAN.append("native")
        return rig.factor * product(x, weight)

    def follow(layers, **changes):
        choice = {
            "setting": SETTING,
            "layer": "block-FP8 linear 64x128 in bfloat16",
            "rival": "Theirs",
            "spans": [[1, 16], [256, 256]],
            "tables": {"table.json": hashlib.sha256(b"{}").hexdigest()[:32]},
            "cache_dir": "nowhere",
        }
        rig.record.write_text(json.dumps({"format": changes.pop("format", 1), "choices": [choice | changes]}))
        choices.Choices("vllm").follow(layers, offers)
        [line] = capsys.readouterr().err.splitlines()
        return line

    rig = SimpleNamespace(follow=follow, factor=1, record=tmp_path / "journal/choices.json")
    rig.record.parent.mkdir()
    (tmp_path / "table.json").write_text("{}")
    monkeypatch.setenv("TILETUNE_DIR", str(tmp_path))
    monkeypatch.setattr(choices, "version", lambda _: "1.2")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    monkeypatch.setattr(_kernels, "block_fp8_linear", native)
    return rig


def who(layer, *sizes):
    RAN.clear()
    for tokens in sizes:
        layer(torch.ones(tokens, 128, dtype=torch.bfloat16))
    return " ".join(RAN)


def test_only_the_layers_and_sizes_that_won_are_taken(rig):
    layers = [Layer(n) for n in (64, 64, 32, 8)]
    assert rig.follow(layers) == (
        f"tiletune in vllm: by the choices loaded from {rig.record}, took 2 x block-FP8 linear 64x128 in bfloat16 from"
        " Theirs at 1-16, 256-256 tokens. Left 1 x block-FP8 linear 32x128 in bfloat16 (it was not raced against"
        " Theirs); 1 x Layer (it has a twist)"
    )
    assert who(layers[1], 0, 1, 16, 17, 256, 257) == "engine native native engine native engine"
    assert who(layers[2], 1) == "engine"


def test_one_compiled_graph_chooses_at_each_size(rig):
    layer, graphs = Layer(64), []
    rig.follow([layer])
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert (who(compiled, 300, 16, 17, 256), len(graphs)) == ("engine native engine native", 1)


def test_a_call_that_the_kernel_refuses_goes_to_the_engine(rig, capsys):
    layer, x = Layer(64), torch.ones(8, 128, dtype=torch.bfloat16)[::2]
    rig.follow([layer])
    assert all(layer(x).equal(product(x, layer.weight) + 1) for _ in range(2))
    assert capsys.readouterr().err.count("x must be contiguous") == 1


@pytest.mark.parametrize(
    ("factor", "changes", "words"),
    [
        (1.3, {}, "differed from that of Theirs by 0.3"),
        (float("nan"), {}, "differed from that of Theirs"),
        (1, {"spans": []}, "Theirs was as fast"),
        (1, {"rival": "Another"}, "not raced against Theirs"),
        (1, {"tables": {"table.json": "00"}}, "tables have changed"),
        (1, {"tables": {"gone.json": "00"}}, "FileNotFoundError"),
        (1, {"format": 2}, "has format 2"),
        *((1, {"setting": SETTING | {fact: "other"}}, "nothing was raced on vllm 1.2") for fact in SETTING),
    ],
)
def test_the_plugin_stands_down_and_says_why(rig, factor, changes, words):
    layer, rig.factor = Layer(64), factor
    line = rig.follow([layer], **changes)
    assert words in line and f"took nothing by {rig.record}" in line
    assert vars(layer.quant_method) == {}
