"""The layer on torch tensors."""

import re

import pytest
import torch
from conftest import TOP_K, batch, error, reference, weights
from tiletune import cpu

GELU = torch.nn.functional.gelu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_any_type_and_layout_of_tensors(dtype):
    parts, (hidden, ids, factors) = weights(), batch(6)
    layer = cpu.Layer.from_tensors(*(part.to(dtype).mT.contiguous().mT for part in parts), TOP_K)
    got = layer(hidden.to(dtype), ids, factors)
    assert got.dtype == dtype and error(got, reference(parts, hidden, ids, factors)) < 0.03
    strided = hidden.to(dtype).T.contiguous().T.unflatten(0, (2, 3))
    assert torch.equal(layer(strided, ids.int().view(2, 3, -1), factors.view(2, 3, -1)).flatten(0, 1), got)
    assert layer(hidden[:0], ids[:0], factors[:0]).shape == (0, layer.hidden)


@pytest.mark.parametrize(
    "activation, formula",
    [
        ("gelu", lambda g, u: GELU(g) * u),
        ("gelu-tanh", lambda g, u: GELU(g, approximate="tanh") * u),
        ("relu-squared", lambda g, u: u.relu() ** 2),
        (cpu.ClampedSwiglu(2, 1, 0.5), lambda g, u: (c := g.clamp(max=1)) * (2 * c).sigmoid() * (u.clamp(-1, 1) + 0.5)),
    ],
)
def test_activations_with_biases(activation, formula):
    parts, inputs = weights(), batch()
    biases = [torch.randn(part.shape[:2]) for part in parts]
    if activation == "relu-squared":
        parts[0] = biases[0] = None
    layer = cpu.Layer.from_tensors(*parts, TOP_K, activation=activation, biases=biases)
    assert error(layer(*inputs), reference(parts, *inputs, formula, biases)) < 0.02


def test_a_saved_layer_gives_the_same_bits(tmp_path):
    layer, inputs = cpu.Layer.from_tensors(*weights(), TOP_K, "int4", options=cpu.Options(cpu.Pool(3))), batch()
    layer.save(tmp_path / "é 1.experts")
    assert torch.equal(cpu.Layer.open(tmp_path / "é 1.experts")(*inputs), layer(*inputs))
    assert not layer.load_tuned(tmp_path)


def test_misuse_raises_with_the_reason():
    (gate, up, down), (hidden, ids, factors) = weights(), batch()
    layer = cpu.Layer.from_tensors(gate, up, down, TOP_K)
    for misuse, reason in [
        (lambda: layer(hidden.double(), ids, factors), "hidden is torch.float64, but must be torch.bfloat16 or"),
        (lambda: layer(hidden[:, :8], ids, factors), "hidden has sizes [9, 8], but must have [9, 512]"),
        (lambda: layer(hidden, ids[:3], factors), "ids has sizes [3, 2], but must have [9, 2]"),
        (lambda: layer(hidden.to("meta"), ids, factors), "hidden is on meta, but must be on the CPU"),
        (lambda: cpu.Layer.from_tensors(gate, up, up, TOP_K), "down has sizes [4, 256, 512], but must have"),
        (lambda: cpu.Layer.from_tensors(gate.float(), up, down, TOP_K), "gate is torch.float32"),
        (lambda: cpu.Layer.from_tensors(None, up, down, TOP_K), "gate has 0 elements"),
        (lambda: cpu.Layer.from_tensors(gate, up, down, 5), "num_experts_per_tok is 5"),
        (lambda: cpu.Layer.from_tensors(gate, up, down, TOP_K, "int3"), "unknown quantisation `int3`"),
        (lambda: cpu.Layer.open("no such file"), "cannot load no such file: No such file"),
        (lambda: cpu.Pool(-1), "threads is -1"),
    ]:
        with pytest.raises(cpu.Error, match=re.escape(reason)):
            misuse()
