"""What each operator hands to the driver, and what it refuses. The driver is `driver.c`, and tensors are the host's."""

import ctypes
import functools
import importlib
import json
import os
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiletune import _experts, _gpu, _kernels, ops

BF16, FP8, STREAM, WORKSPACE = torch.bfloat16, torch.float8_e4m3fn, 0x5000, 0x7000_0000
COUNTS = "is_capturing", "graphs_made", "graphs_launched"
# The places of each kernel's arguments that are addresses, and of those that are 32-bit numbers.
ARGUMENTS = {
    "quantise": ([0, 1, 2], [3, 4, 5]),
    "w8a8": ([2, 3, 4, 5, 8], [6, 7, 9]),
    "route": ([2, 3, 15, 17, 18], [1, 4, 5]),
    "experts": (range(2, 7), []),
    "rms_norm": ([0, 1, 2, 4, 5, 6, 7], [3]),
    "repack": ([0, 1, 2, 3, 6], [4, 5]),
    "sum": ([3], [4, 5]),
    "lora_shrink": (range(1, 10), []),
    "lora_expand": (range(10), []),
    "mot": ([3, 4, 5, 8, 9, 10, 11, 13, 14, 15, 16], [6, 12, 17]),
}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source, library = Path(__file__).with_name("driver.c"), folder / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    counts = {name: ctypes.c_int.in_dll(ctypes.CDLL(library), name) for name in COUNTS}
    seen = SimpleNamespace(launches=[], held=[], **counts)

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)))
    def on_launch(symbol, stream, arguments):
        lists = [[arguments[at][0] for at in places] for places in ARGUMENTS[symbol.decode()]]
        seen.launches.append((symbol.decode(), *lists) if stream == STREAM else "on another stream")

    def load(device, dtype, request):
        functions = _gpu.Torch(
            *(torch.Tensor, _gpu.made_types(dtype), lambda device: device, lambda _: STREAM),
            lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
            lambda size, stream: seen.held.append(size) or WORKSPACE,
            lambda address: seen.held.pop(),
        )
        return importlib.import_module("tiletune._native").Kernel(request, -1, functions)

    ctypes.c_void_p.in_dll(ctypes.CDLL(library), "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    nvrtc = next(Path(os.environ["TILETUNE_TEST_PYTHON"]).parents[1].rglob("libnvrtc.so.13"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILETUNE_NVRTC", str(nvrtc.parent))
        patch.setattr(_gpu, "_load", functools.cache(load))
        for module in (_kernels, _experts):
            patch.setattr(module, "kernel", lambda _, dtype, **layer: _gpu.kernel(0, dtype, **layer))
        yield seen
    for function in (*vars(_kernels).values(), *vars(_experts).values()):
        getattr(function, "cache_clear", int)()


def launched(driver, operator, *arguments, **more):
    driver.launches.clear()
    output = operator(*arguments, **more)
    assert driver.held == []
    return output, list(driver.launches)


def at(*tensors):
    return [tensor.data_ptr() for tensor in tensors]


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def test_a_linear_layer_quantises_into_its_workspace_or_takes_the_callers_scales(driver):
    x, weight, scales = empty(2, 3, 256), torch.nn.Parameter(empty(64, 256, dtype=FP8), False), torch.empty(1, 2)
    output, launches = launched(driver, ops.block_fp8_linear, x, weight, scales)
    assert (output.shape, output.dtype, output.is_contiguous()) == ((2, 3, 64), BF16, True)
    assert launches == [
        ("quantise", [*at(x), WORKSPACE, WORKSPACE + 6 * 256], [6, 1, 6]),
        ("w8a8", [WORKSPACE, *at(weight), WORKSPACE + 6 * 256, *at(scales, output)], [1, 6, 6]),
    ]
    x, x_scales = empty(9, 256, dtype=FP8)[2:], torch.empty(2, 12).T[4:11]
    output, launches = launched(driver, ops.block_fp8_linear, x, weight, scales, x_scales)
    assert launches == [("w8a8", at(x, weight, x_scales, scales, output), [1, 12, 7])]
    output, launches = launched(driver, ops.block_fp8_linear, empty(0, 256), weight, scales)
    assert (output.shape, launches) == ((0, 64), [])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": empty(4, 128)}, r"x must be torch.bfloat16 of \[\.\.\., 256\]"),
        ({"x": empty(8, 256)[::2]}, r"x must be contiguous, and has the strides \[512, 1\]"),
        ({"x": empty(300)[1:257]}, "multiple of 16"),
        ({"x": empty(4, 256, dtype=torch.float16), "dtype": BF16}, "and is torch.float16"),
        ({"weight": empty(64, 256)}, "weight must be torch.float8_e4m3fn"),
        ({"weight": empty(256, 64, dtype=FP8).T}, "weight must be contiguous"),
        ({"scales": torch.empty(2, 1)}, r"scales must be torch.float32 of \[1, 2\], and is torch.float32 of \[2, 1\]"),
        ({"scales": [1.0, 1.0]}, "scales must be a tensor"),
        ({"scales": torch.empty(1, 2, device="meta")}, "scales (cannot be read|is on meta)"),
        ({"x_scales": torch.empty(4, 2)}, "x must be torch.float8_e4m3fn"),
    ],
)
def test_a_wrong_tensor_is_refused_with_the_reason(driver, change, words):
    right = {"x": empty(4, 256), "weight": empty(64, 256, dtype=FP8), "scales": torch.empty(1, 2)}
    driver.launches.clear()
    with pytest.raises(ops.Error, match=words):
        ops.block_fp8_linear(**right | change)
    assert (driver.launches, driver.held) == ([], [])


def test_several_kernels_are_one_graph_with_new_arguments_unless_the_stream_is_captured(driver):
    weight, scales, inputs = empty(384, 128, dtype=FP8), torch.empty(3, 1), [empty(5, 128) for _ in range(3)]
    made, before = driver.graphs_made.value, driver.graphs_launched.value
    for x, is_capturing, graphs in zip(inputs, (0, 0, 1), (1, 2, 2)):
        driver.is_capturing.value = is_capturing
        output, (quantise, product) = launched(driver, ops.block_fp8_linear, x, weight, scales)
        assert [quantise[1][0], product[1][-1]] == at(x, output)
        assert (driver.graphs_made.value - made, driver.graphs_launched.value - before) == (1, graphs)
    driver.is_capturing.value = 0


def test_experts_take_their_share_their_factor_and_a_borrowed_workspace(driver):
    x, ids, weights, lent = empty(5, 128), empty(5, 2, dtype=torch.int32), torch.empty(5, 2), empty(1 << 20)
    stored = empty(4, 256, 128, dtype=FP8), empty(4, 128, 128, dtype=FP8), torch.empty(4, 2, 1), torch.empty(4, 1, 1)
    output, launches = launched(driver, ops.experts, x, ids, weights, *stored, 4, 16, 2.5)
    assert [launch[0] for launch in launches] == ["route", "experts", "quantise", "experts", "sum"]
    assert launches[0][1:] == ([*at(ids, weights), 0, *at(x), launches[1][1][0]], [0, 4, 5])
    assert set(at(*stored[::2])) < set(launches[1][1]) and set(at(*stored[1::2])) < set(launches[3][1])
    assert launches[4][1:] == (at(output), [5, *struct.unpack("I", struct.pack("f", 2.5))])

    more = {"in_place": True, "borrow": lambda size: lent}
    output, launches = launched(driver, _experts.experts, x, ids, weights, *stored, 4, 16, **more)
    assert output is x and launches[4][1] == at(x) and 0 < launches[1][1][0] - lent.data_ptr() < lent.nbytes
    with pytest.raises(ops.Error, match="ids must be torch.int32"):
        ops.experts(x, ids.long(), weights, *stored, 4, 16)

    many = empty(16385, 128), empty(16385, 2, dtype=torch.int32), torch.empty(16385, 2)
    _, launches = launched(driver, ops.experts, *many, *stored, 4, 16)
    assert [launch[0] for launch in launches] == ["route", "route", "experts", "quantise", "experts", "sum"]
    assert launches[1][1][3:] == [*at(many[0]), launches[2][1][0]]


def test_experts_take_logits_of_either_width_and_the_marks_of_padding(driver):
    x, stored, marks = empty(5, 128), (empty(4, 256, 128), empty(4, 128, 128)), empty(5, dtype=torch.bool)
    for logits, padding, given in [(torch.empty(5, 4), marks, 1), (empty(5, 4), None, 2)]:
        _, launches = launched(driver, _experts.experts, x, _experts.Logits(logits, 2, padding), None, *stored)
        name, addresses, numbers = launches[0]
        assert (name, numbers) == ("route", [given, 0, 5])
        assert addresses[:3] == [*at(logits), 0, marks.data_ptr() * (padding is marks)]
    for logits, padding, words in [
        (empty(5, 3), None, "logits must be"),
        (empty(5, 4), marks[1:], "must have 5 bytes"),
    ]:
        with pytest.raises(ops.Error, match=words):
            _experts.experts(x, _experts.Logits(logits, 2, padding), None, *stored)


def test_4_bit_experts_are_repacked_from_their_order_and_run_with_their_biases(driver):
    def awq(n, k):
        return ops.Stored(
            empty(4, k, n // 8, dtype=torch.int32), empty(4, k // 64, n), empty(4, k // 64, n // 8, dtype=torch.int32)
        )

    stored = awq(256, 192), awq(192, 128)
    (gate_up, down, packing), launches = launched(driver, ops.pack_experts, *stored, BF16, "awq")
    assert launches == [("repack", [*at(*own[:3]), 0, *at(to)], [2, 0]) for own, to in zip(stored, (gate_up, down))]
    assert (gate_up.dtype, gate_up.shape) == (torch.uint8, (4, 4 * 3 * (2048 + 192)))

    given = empty(5, 192), empty(5, 2, dtype=torch.int32), torch.empty(5, 2), gate_up, down
    more = {"gate_up_bias": empty(4, 256), "down_bias": empty(4, 192), "packing": packing}
    _, launches = launched(driver, ops.experts, *given, **more, activation="clamped_swiglu", clamp=[7, 1.702, 1])
    assert [launch[0] for launch in launches] == ["route", "experts", "experts", "sum"]
    for change, words in [
        ({"down_bias": None}, "biases must be given"),
        ({"down_bias": empty(4, 256)}, r"down_bias must be torch.bfloat16 of \[4, 192\]"),
        ({"activation": "relu2"}, "with a gate"),
        ({"activation": "swish"}, "the activation is one of"),
        ({"packing": packing.replace("bfloat16", "float16")}, "are for torch.float16"),
        ({"packing": packing.replace("128", "192")}, "gate_up must be torch.uint8 of"),
        ({"packing": "int4"}, "what pack_experts gave"),
    ]:
        with pytest.raises(ops.Error, match=words):
            ops.experts(*given, **more | change)
    for change, words in [
        ({"scales": empty(4, 3, 128)}, "the scales of gate_up are"),
        ({"scales": empty(4, 3, 256, dtype=torch.float16)}, "the scales of both must be"),
        ({"zero_points": empty(4, 3, 32, dtype=torch.uint8)}, "the zero points of gate_up must have 1536 bytes"),
        ({"zero_points": None}, "zero points must be given"),
        ({"factors": torch.empty(4, 2)}, "NVFP4"),
    ]:
        with pytest.raises(ops.Error, match=words):
            ops.pack_experts(stored[0]._replace(**change), stored[1], BF16, "awq")


def test_the_norm_leaves_fp8_with_its_scales(driver):
    x, residual, weight = empty(5, 256), empty(5, 256), empty(256)
    outputs, [(_, words, _)] = launched(driver, _kernels.norm, x, residual, weight, 1e-6)
    normed, total, values, scales = outputs
    assert words == at(x, residual, weight, total, normed, values, scales)
    assert (values.dtype, values.shape, scales.shape) == (FP8, (5, 256), (2, 5))


def test_a_gated_product_needs_the_quantiser_only_after_a_split_tile(driver, tmp_path, monkeypatch):
    tile = {"path": "wgmma", "block_m": 8, "block_n": 256, "swap": True, "blocks_per_sm": 1, "async_store": False}
    table = {size: tile | {"cluster": cluster, "group_m": 8} for size, cluster in ((1, {"split_k": 2}), (5, "alone"))}
    name = "tiletune-w8a8-block,N=768,K=256,block=128x128,out=bfloat16,gate=silu,device=NVIDIA_H100_80GB_HBM3.json"
    (tmp_path / name).write_text(json.dumps({"format_version": 1} | table))
    monkeypatch.setattr(_gpu.folders, "tables", str(tmp_path))
    weight, weight_scales = empty(768, 256, dtype=FP8), torch.empty(6, 2)

    def run(tokens):
        x, scales = empty(tokens, 256, dtype=FP8), torch.empty(2, tokens).T
        outputs, launches = launched(driver, _kernels.gated, x, scales, weight, weight_scales, BF16)
        assert [own.shape for own in outputs] == [(tokens, 384), (3, tokens)]
        return at(x, weight, scales, weight_scales), at(*outputs), launches

    inputs, outputs, launches = run(1)
    assert launches == [("w8a8", [*inputs, WORKSPACE], [1, 1, 1]), ("quantise", [WORKSPACE, *outputs], [1, 1, 1])]
    inputs, outputs, launches = run(5)
    assert launches == [("w8a8", [*inputs, outputs[0]], [1, 5, 5])]


def test_lora_passes_its_lists_in_order_and_the_outputs_stride(driver):
    x, a, b, scalings, wide = empty(5, 64), empty(2, 32, 64), empty(2, 72, 16), torch.empty(2), empty(5, 96)
    batch = [empty(size, dtype=torch.int32) for size in (4, 3, 2, 5)]
    narrow, [(_, words, _)] = launched(driver, ops.lora_shrink, x, a, 2, *batch)
    assert narrow.shape == (5, 32) and words[-5:] == [*at(*batch), 3] and set(at(x, a, narrow)) <= set(words)
    _, [(_, words, _)] = launched(driver, ops.lora_expand, wide[:, 8:80], narrow, b, [64, 8], scalings, *batch)
    assert words[-4:] == at(*batch) and {*at(narrow, b, wide[:, 8:], scalings), 96} <= set(words)
    with pytest.raises(ops.Error, match=r"bounds must be torch.int32 of \[4\]"):
        ops.lora_shrink(x, a, 2, batch[1], *batch[1:])


def test_a_mot_layer_keeps_its_sides_apart(driver):
    x, rows = empty(5, 64), [empty(count, dtype=torch.int64) for count in (2, 3)]
    weights, biases = [empty(32, 64, dtype=FP8) for _ in rows], [empty(32) for _ in rows]
    scales = [torch.empty(32) for _ in rows]
    output, [quantise, product] = launched(driver, ops.mot_linear, x, *rows, *weights, *biases, *scales)
    sides = [address for side in zip(weights, scales, biases, rows) for address in at(*side)]
    assert product == ("mot", [*quantise[1][1:], *at(output), *sides], [1, 2, 3])
    with pytest.raises(ops.Error, match="2 text rows and 2 VAE rows are not x's 5"):
        ops.mot_linear(x, rows[0], rows[0], *weights, *biases, *scales)
