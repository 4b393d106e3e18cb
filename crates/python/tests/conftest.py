"""Small random models, and plain arithmetic to hold the layer to."""

import json

import pytest
import safetensors.torch
import torch

EXPERTS, HIDDEN, WIDTH, TOP_K = 4, 512, 256, 2
SIDES = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def weights():
    return [(0.04 * torch.randn(EXPERTS, *sides)).bfloat16() for sides in SIDES.values()]


def batch(tokens=9):
    ids = torch.rand(tokens, EXPERTS).argsort(1)[:, :TOP_K].contiguous()
    return torch.randn(tokens, HIDDEN).bfloat16(), ids, 0.2 + torch.rand(tokens, TOP_K)


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def reference(parts, hidden, ids, factors, activation=swiglu, biases=(None,) * 3):
    def times(at, vectors):
        product = torch.einsum("tkoi,tki->tko", parts[at].float()[ids], vectors)
        return product if biases[at] is None else product + biases[at].float()[ids]

    tokens = hidden.float()[:, None].expand(-1, TOP_K, -1)
    gate = None if parts[0] is None else times(0, tokens)
    return (times(2, activation(gate, times(1, tokens))) * factors[..., None]).sum(1)


def error(got, want):
    return float((got.float() - want.float()).abs().mean() / want.float().abs().mean())


def write_folder(folder, tensors, **config):
    """In two shards with an index, as published models come."""
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "intermediate_size": WIDTH}
    counts = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "num_attention_heads": 4, "num_hidden_layers": 4}
    (folder / "config.json").write_text(json.dumps({"rms_norm_eps": 1e-6, **sizes, **counts, **config}))
    homes = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for file in set(homes.values()):
        own = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if homes[name] == file}
        safetensors.torch.save_file(own, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def apart(parts, encode=lambda matrix: ({"weight": matrix}, matrix), names=None, stem="mlp.experts"):
    """The tensors of layer 3 with each matrix on its own, and the values that they stand for."""
    tensors, values = {}, []
    for name, part in zip(names or ("gate_proj", "up_proj", "down_proj"), parts):
        encoded = [] if part is None else [encode(matrix) for matrix in part]
        for expert, (own, _) in enumerate(encoded):
            tensors |= {f"model.layers.3.{stem}.{expert}.{name}.{end}": tensor for end, tensor in own.items()}
        values.append(torch.stack([matrix for _, matrix in encoded]) if encoded else None)
    return tensors, values
