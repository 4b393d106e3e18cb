"""How the plugin fuses a decoder layer. The native kernels are stand-ins in plain torch that say when they ran."""

import pytest
import torch
from tiletune import _kernels
from tiletune._plugins import fused
from tiletune._plugins.linear import Linear
from tiletune._plugins.offer import Gate, Left

BF16, FP8, K, RAN = torch.bfloat16, torch.float8_e4m3fn, 128, []


def rms_norm(x, residual, weight, epsilon):
    total = x if residual is None else x + residual
    return torch.nn.functional.rms_norm(total, (K,), weight, epsilon), total


def product(x, weight):
    return (x.float() @ weight.float().T / 16).to(BF16)


def quantised(x):
    return x.to(FP8), torch.ones(x.shape[1] // 128, len(x))


class RMSNorm(torch.nn.Module):
    has_weight, variance_epsilon, weight = True, 0.1, torch.rand(K, dtype=BF16)

    def forward(self, x, residual=None, extra=None):
        normed, total = rms_norm(x if extra is None else x + extra, residual, self.weight, self.variance_epsilon)
        return normed if residual is None else (normed, total)


class SiluAndMul(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.silu(x[:, :K]) * x[:, K:]


class Method:
    def apply(self, layer, x, bias=None):
        return product(x, layer.weight) + (0 if bias is None else bias)


class Product(torch.nn.Module):
    def __init__(self, n, bias=None):
        super().__init__()
        self.weight, self.weight_scale_inv, self.bias = torch.randn(n, K).to(FP8), torch.ones(n // 128, 1), bias
        self.quant_method = Method()

    def forward(self, x):
        return self.quant_method.apply(self, x, self.bias)


class LlamaMLP(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj, self.act_fn, self.down_proj = Product(2 * K), SiluAndMul(), Product(K)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)))


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm, self.mlp = RMSNorm(), RMSNorm(), LlamaMLP()
        self.self_attn = torch.nn.ModuleDict({"qkv_proj": Product(K, torch.randn(K, dtype=BF16))})

    def forward(self, x):
        normed, total = self.post_attention_layernorm(self.self_attn.qkv_proj(self.input_layernorm(x)), x)
        return self.mlp(normed) + total


class Plain(Linear):
    def hook(self, engine, gate):
        return engine


def offers(layer):
    return list(fused.offers(layer, lambda module: [Plain(module, BF16, "Theirs")]))


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    def norm(x, residual, *rest):
        RAN.append("norm")
        normed, total = rms_norm(x, residual, *rest)
        return normed, total.clone()[: 0 if residual is None else None], *quantised(normed)

    def gated(x, x_scales, weight, *_):
        RAN.append("gated")
        return quantised(SiluAndMul()(product(x, weight)))

    def linear(x, weight, _scales, x_scales, settled):
        RAN.append("linear")
        assert (x.dtype, x_scales.shape, settled) == (FP8, (len(x), 1), True)
        return product(x, weight)

    torch.manual_seed(0)
    for name, stand_in in {"norm": norm, "gated": gated}.items():
        monkeypatch.setattr(_kernels, name, stand_in)
    monkeypatch.setattr(_kernels, "_linear", lambda *_: linear)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_is_five_kernels_with_the_engines_output(compiled):
    layer, inputs = Decoder(), [torch.randn(tokens, K, dtype=BF16) for tokens in (5, 33)]
    right = [layer(x).float() for x in inputs]
    found = offers(layer)
    assert [offer.layer for offer in found] == [
        "RMS norm and block-FP8 linear 128x128 in bfloat16",
        "RMS norm and block-FP8 MLP 128x128 in bfloat16",
    ]
    assert all(0 < offer.difference([3]) < offer.tolerance for offer in found)
    for offer in found:
        offer.serve(Gate([(1, 8)]))
    run = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else layer
    for x, wanted in zip(inputs, right):
        RAN.clear()
        assert (run(x) - wanted).norm() < 0.06 * wanted.norm()
        assert RAN == ["norm", "linear", "norm", "gated", "linear"]


def test_what_the_kernels_do_not_compute_stays_the_engines():
    layer, x = Decoder(), torch.randn(4, K, dtype=BF16)
    right = layer.mlp(layer.post_attention_layernorm(x, x, x)[0])
    for offer in offers(layer):
        offer.serve(Gate([(1, 8)]))
    RAN.clear()
    assert layer.mlp(layer.post_attention_layernorm(x, x, x)[0]).equal(right) and RAN == []
    layer.mlp(2 * layer.post_attention_layernorm(x))
    assert RAN == ["norm"]

    layer.mlp.act_fn = torch.nn.GELU()
    assert len(offers(layer)) == 1
    layer.self_attn.qkv_proj.tp_size = 2
    with pytest.raises(Left, match="all-reduce"):
        offers(layer)
    layer.input_layernorm.variance_size_override = 64
    with pytest.raises(Left, match="no plain RMS norm"):
        offers(layer)
