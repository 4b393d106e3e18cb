"""Each format of checkpoint, held to the values that its makers' own code reads or writes."""

import ast
import functools
import math
import os
import re
from pathlib import Path

import gguf
import numpy
import pytest
import torch
from conftest import EXPERTS, SIDES, TOP_K, apart, batch, error, reference, swiglu, weights, write_folder
from gguf import GGMLQuantizationType as Kind
from tiletune import cpu

#: Quantising the activations alone stays under the first, and the weights too under the second.
KEPT, INT8 = 0.016, 0.03


def lift(file, *names):
    """Some functions of an unpacked wheel, without importing it."""
    tree = ast.parse(Path(os.environ["TILETUNE_TEST_ENGINES"], file).read_text())
    tree.body = [node for node in tree.body if getattr(node, "name", "") in names]
    scope = {"torch": torch, "numpy": numpy, "math": math}
    exec("from __future__ import annotations\n" + ast.unparse(tree), scope)
    return scope


VLLM = lift(
    "vllm-0.26.0/vllm/model_executor/layers/quantization/utils/quant_utils.py",
    *("get_pack_factor", "pack_rows", "pack_cols", "awq_pack"),
)
COMPRESSED = lift("compressed_tensors-0.21.0/compressed_tensors/compressors/pack_quantized/helpers.py", "pack_to_int32")


def holds(path, values, limit, activation=swiglu, biases=(None,) * 3, quant=None):
    checkpoint, (hidden, ids, factors) = cpu.Checkpoint(path), batch()
    assert checkpoint.layers == [3]
    layer, saved = checkpoint.load(3, quant), (path if path.is_dir() else path.parent) / "3.experts"
    got = layer(hidden.float(), ids, factors)
    assert error(got, reference(values, hidden, ids, factors, activation, biases)) < limit
    layer.save(saved)
    assert torch.equal(cpu.Layer.open(saved)(hidden.float(), ids, factors), got)
    assert limit != KEPT or 8 * saved.stat().st_size < 5.5 * sum(part.numel() for part in values)


def blocks(kind, sides):
    """Random bytes under sane scales, which reach every bit of the format, and what gguf reads in them."""
    (width, size), scales = gguf.GGML_QUANT_SIZES[kind], {Kind.Q6_K: [208], Kind.Q4_K: [0, 2], Kind.Q5_K: [0, 2]}
    data = torch.randint(0, 256, (EXPERTS, sides[0], sides[1] // width, size), dtype=torch.uint8)
    step = (0.5 + torch.rand(*data.shape[:3], 1)).half() / 1024
    if kind == Kind.MXFP4:
        data[..., 0] = data[..., 0] % 4 + 120
    else:
        for at, factor in zip(scales.get(kind, [0]), [1, 15.5 if kind == Kind.Q5_K else 7.5]):
            data[..., at : at + 2] = (step * factor).view(torch.uint8)
    values = torch.from_numpy(gguf.dequantize(data.flatten(2).numpy(), kind))
    return data.flatten(2).numpy(), values


def write_gguf(file, tensors, family="qwen3moe", **options):
    writer = gguf.GGUFWriter(file, family, **options)
    writer.add_expert_used_count(TOP_K)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(f"blk.3.ffn_{name}", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def gguf_of(kinds):
    made = {name: blocks(kind, sides) for (name, sides), kind in zip(SIDES.items(), kinds)}
    tensors = {f"{name}_exps.weight": (data, kind) for (name, (data, _)), kind in zip(made.items(), kinds)}
    return tensors, [values for _, values in made.values()]


@pytest.mark.parametrize("kind", [Kind.Q4_0, Kind.Q4_K, Kind.MXFP4, Kind.Q8_0, Kind.Q6_K, Kind.Q5_0, Kind.Q5_K])
def test_gguf(kind, tmp_path):
    tensors, values = gguf_of([kind] * 3)
    holds(write_gguf(tmp_path / "m.gguf", tensors), values, KEPT if "4" in kind.name else INT8)
    holds(tmp_path, values, INT8, quant="int8")


@pytest.mark.parametrize("kinds", [[Kind.Q4_K, Kind.Q4_K, Kind.Q6_K], [Kind.Q4_0, Kind.Q4_K, Kind.MXFP4]])
def test_a_mixed_gguf_in_parts(kinds, tmp_path):
    tensors, values = gguf_of(kinds)
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    holds(tmp_path / "m-00002-of-00003.gguf", values, INT8)
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(cpu.Error, match="m-00003-of-00003.gguf: No such file"):
        cpu.Checkpoint(tmp_path)


def gpt_oss(gate, up):
    return gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (up.clamp(-7, 7) + 1)


def test_gpt_oss_in_its_three_forms(tmp_path):
    tensors, values = gguf_of([Kind.MXFP4] * 3)
    biases = [(3 * torch.randn(EXPERTS, rows)).bfloat16() for rows, _ in SIDES.values()]
    tensors |= {f"{name}_exps.bias": (bias.float().numpy(), None) for name, bias in zip(SIDES, biases)}
    holds(write_gguf(tmp_path / "m.gguf", tensors, "gpt-oss"), values, KEPT, gpt_oss, biases)

    def in_turns(parts):
        return {"gate_up_proj": torch.stack(parts[:2], 2).flatten(1, 2), "down_proj": parts[2]}

    def check(tensors, limit):
        tensors |= {f"{name}_bias": bias for name, bias in in_turns(biases).items()}
        named = {f"model.layers.3.mlp.experts.{name}": tensor for name, tensor in tensors.items()}
        holds(write_folder(tmp_path, named, model_type="gpt_oss", swiglu_limit=7), values, limit, gpt_oss, biases)

    check({name: part.mT.bfloat16() for name, part in in_turns(values).items()}, INT8)
    packed = {}
    for name, part in in_turns([torch.from_numpy(tensors[f"{name}_exps.weight"][0]) for name in SIDES]).items():
        part = part.unflatten(2, (-1, 17))
        levels = torch.cat([part[..., 1:] & 15, part[..., 1:] >> 4], -1)
        packed |= {f"{name}_blocks": levels[..., ::2] | levels[..., 1::2] << 4, f"{name}_scales": part[..., 0]}
    check(packed, KEPT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_floats_under_each_naming(dtype, tmp_path):
    parts = [part.to(dtype) for part in weights()]
    joined = torch.cat(parts[:2], 1)
    stacks = [
        {"block_sparse_moe.input_linear.weight": joined, "block_sparse_moe.output_linear.weight": parts[2]},
        {"mlp.experts.gate_up_proj": joined, "mlp.experts.down_proj": parts[2]},
        {"feed_forward.experts.gate_up_proj": joined.mT, "feed_forward.experts.down_proj": parts[2].mT},
    ]
    namings = [{f"model.language_model.layers.3.{name}": part for name, part in each.items()} for each in stacks]
    others = {"mtp.layers.0.mlp.experts.down_proj": parts[0], "model.layers.2.mlp.shared_experts.up_proj": parts[0]}
    for tensors in [apart(parts)[0], apart(parts, names=("w1", "w3", "w2"))[0], *namings]:
        holds(write_folder(tmp_path, tensors | others), parts, INT8)


@pytest.mark.parametrize(
    "config, activation",
    [
        ({"hidden_act": "relu2"}, lambda g, u: u.relu() ** 2),
        ({"hidden_activation": "gelu_pytorch_tanh"}, lambda g, u: torch.nn.functional.gelu(g, approximate="tanh") * u),
        ({"swiglu_limit": 0.5}, lambda g, u: swiglu(g.clamp(max=0.5), u.clamp(-0.5, 0.5))),
    ],
)
def test_the_activation_is_the_configs(config, activation, tmp_path):
    parts = [None, *weights()[1:]] if "hidden_act" in config else weights()
    holds(write_folder(tmp_path, apart(parts)[0], **config), parts, 0.035, activation)


def fp8(matrix, block, name):
    height, width = (size or side for size, side in zip(block, matrix.shape))
    scales = 0.01 * 2 ** torch.randn(len(matrix) // height, matrix.shape[1] // width)
    each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
    stored = torch.randn(matrix.shape).to(torch.float8_e4m3fn)
    return {"weight": stored, name: scales.squeeze() if scales.numel() == 1 else scales}, stored.float() * each


@pytest.mark.parametrize("block, name", [((128, 128), "_inv"), ((1, 0), ""), ((0, 0), "")])
def test_fp8(block, name, tmp_path):
    tensors, values = apart(weights(), functools.partial(fp8, block=block, name=f"weight_scale{name}"))
    holds(write_folder(tmp_path, tensors), values, INT8)


def int4(matrix, method, group):
    (rows, width), group = matrix.shape, group or matrix.shape[1]
    levels, zeros = torch.randint(0, 16, (rows, width)), torch.randint(6, 10, (rows, width // group))
    steps = (0.004 * 2 ** torch.randn(zeros.shape)).to(torch.bfloat16 if "compressed" in method else torch.float16)
    order = (torch.randperm(width) if method == "shuffled" else torch.arange(width)) // group
    if method == "awq":
        pack, own = (lambda part: VLLM["awq_pack"](part.T.contiguous(), 4, *part.T.shape)), {"scales": steps.T}
        own |= {"qweight": pack(levels), "qzeros": pack(zeros)}
    elif "compressed" in method:
        own = {"weight_packed": COMPRESSED["pack_to_int32"]((levels - 8).to(torch.int8), 4), "weight_scale": steps}
        if method == "compressed":
            zeros[:] = 8
        else:
            own["weight_zero_point"] = COMPRESSED["pack_to_int32"]((zeros - 8).to(torch.int8), 4, packed_dim=0)
    else:
        own = {"qweight": VLLM["pack_rows"](levels.T, 4, width, rows), "scales": steps.T, "g_idx": order.int()}
        own["qzeros"] = VLLM["pack_cols"](zeros.T - int(method != "gptq_v2"), 4, *zeros.T.shape)
    return own, (levels - zeros[:, order]) * steps.float()[:, order]


@pytest.mark.parametrize("group", [32, 128, 0])
@pytest.mark.parametrize("method", ["awq", "gptq", "gptq_v2", "shuffled", "compressed", "compressed with zeros"])
def test_int4(method, group, tmp_path):
    tensors, values = apart(weights(), functools.partial(int4, method=method, group=group))
    config = {"quant_method": "gptq", "bits": 4, "group_size": group or -1, "checkpoint_format": method}
    folder = write_folder(tmp_path, tensors, **({"quantization_config": config} if "gptq" in method else {}))
    holds(folder, values, INT8 if method == "shuffled" else KEPT)
    holds(folder, values, INT8, quant="int8")


def test_what_cannot_be_read_is_refused_with_the_reason(tmp_path):
    def refuses(path, reason, layer=3):
        with pytest.raises(cpu.Error, match=re.escape(reason)):
            cpu.Checkpoint(path).load(layer)

    refuses(tmp_path, "it holds no safetensors or GGUF file")
    tensors, _ = gguf_of([Kind.Q4_0] * 3)
    file = write_gguf(tmp_path / "a.gguf", tensors)
    refuses(file, "layer 0 has no routed experts", layer=0)
    other = write_gguf(tmp_path / "b.gguf", tensors | {"up_exps.weight": (numpy.zeros((4, 256, 220), "u1"), Kind.Q3_K)})
    refuses(other, "blk.3.ffn_up_exps.weight, of type Q3_K")
    refuses(tmp_path, "several GGUF models")
    file.write_bytes(file.read_bytes()[:-100])
    refuses(file, "it is not a whole GGUF file")
    os.mkfifo(tmp_path / "pipe")
    refuses(tmp_path / "pipe", "it is not a regular file")

    tensors, up = apart(weights())[0], "model.layers.3.mlp.experts.2.up_proj.weight"
    refuses(write_folder(tmp_path, tensors, hidden_act="relu"), "does not compute its experts' activation, relu")
    refuses(write_folder(tmp_path, tensors | {up: tensors[up][:, :64]}), "gate_proj has sizes [256, 512], where")
    refuses(write_folder(tmp_path, tensors | {up: tensors[up] / 0}), "the up matrix of expert 2 has a weight that")
    nvfp4 = {up: torch.zeros(256, 256, dtype=torch.uint8), f"{up}_scale": torch.ones(256, 32).to(torch.float8_e4m3fn)}
    refuses(write_folder(tmp_path, tensors | nvfp4), "is in no format that the layer reads")
    (tmp_path / "model-1.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    refuses(tmp_path, "model-1.safetensors: it is not a whole safetensors file")
