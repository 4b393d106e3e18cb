"""Each way to run one layer's experts: tiletune's, and the peers' own libraries."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import gguf
import safetensors.torch
import torch
from granite import Experts
from tiletune import cpu

Linear = Callable[[torch.Tensor], torch.Tensor]


class Weights:
    """One layer's gate, up and down, each stacked, and the forms that several contestants share."""

    def __init__(self, parts: list[torch.Tensor], top_k: int) -> None:
        self.parts, self.top_k = parts, top_k
        self.quantised = functools.cache(lambda kind: [_ggml_quantise(kind, part) for part in parts])


def _by_loop(linears: list[list[Linear]]) -> Experts:
    def run(tokens: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        result = torch.zeros_like(tokens)
        for expert, (gate, up, down) in enumerate(zip(*linears)):
            rows, places = (ids == expert).nonzero().T
            if len(rows):
                gated = torch.nn.functional.silu(gate(tokens[rows])) * up(tokens[rows])
                result.index_add_(0, rows, down(gated) * weights[rows, places, None])
        return result

    return run


def exact(parts: list[torch.Tensor]) -> Experts:
    return _by_loop([[functools.partial(torch.nn.functional.linear, weight=w) for w in part] for part in parts])


def ours(quant: str, weights: Weights) -> Experts:
    gate, up, down = weights.parts
    return cpu.Layer.from_tensors(gate, up, down, weights.top_k, quant)


def _package(name: str) -> Path:
    found = importlib.util.find_spec(name)
    if found is None or found.origin is None:
        raise SystemExit(f"{name} is not installed; measurements/README.md says how, and --only leaves it out")
    return Path(found.origin).parent


class _Arena(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


@functools.cache
def _ggml(name: str, result: Any, *arguments: Any) -> Any:
    function = ctypes.CDLL(str(_package("llama_cpp") / "lib/libggml-cpu.so"))[f"ggml_{name}"]
    function.restype, function.argtypes = result, arguments
    return function


def _ggml_quantise(kind: gguf.GGMLQuantizationType, stack: torch.Tensor) -> torch.Tensor:
    (block, size), (count, rows, width) = gguf.GGML_QUANT_SIZES[kind], stack.shape
    result = torch.empty(count, rows, width // block * size, dtype=torch.uint8)
    quantise = _ggml("quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(lambda a, b: quantise(kind, a.data_ptr(), b.data_ptr(), 0, rows, width, None), stack, result))
    return result


def _ggml_linear(kind: gguf.GGMLQuantizationType, matrix: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    data, result = _ggml("get_data", c_void_p, c_void_p), torch.empty(len(tokens), len(matrix))
    room = matrix.nbytes + 2 * tokens.nbytes + result.nbytes + (4 << 20)
    context = _ggml("init", c_void_p, _Arena)(_Arena(room, None, False))

    def copy(kind: int, source: torch.Tensor) -> Any:
        new = _ggml("new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
        tensor = new(context, kind, tokens.shape[1], len(source))
        ctypes.memmove(data(tensor), source.data_ptr(), source.nbytes)
        return tensor

    product = _ggml("mul_mat", *[c_void_p] * 4)(context, copy(kind, matrix), copy(0, tokens))
    graph = _ggml("new_graph", c_void_p, c_void_p)(context)
    _ggml("build_forward_expand", None, c_void_p, c_void_p)(graph, product)
    if _ggml("graph_compute_with_ctx", c_int, c_void_p, c_void_p, c_int)(context, graph, torch.get_num_threads()):
        raise RuntimeError("ggml failed")
    ctypes.memmove(result.data_ptr(), data(product), result.nbytes)
    _ggml("free", None, c_void_p)(context)
    return result


def ggml(kind: gguf.GGMLQuantizationType, weights: Weights) -> Experts:
    return _by_loop([[functools.partial(_ggml_linear, kind, w) for w in part] for part in weights.quantised(kind)])


def ours_on_gguf(kind: gguf.GGMLQuantizationType, weights: Weights) -> Experts:
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(f"{folder}/layer.gguf", "granitemoe")
        writer.add_expert_used_count(weights.top_k)
        for name, part in zip(("gate", "up", "down"), weights.quantised(kind)):
            writer.add_tensor(f"blk.0.ffn_{name}_exps.weight", part.numpy(), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return cpu.Checkpoint(folder).load(0)


def _fp8(stack: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Blocks of 128 by 128, and their scales."""
    blocks = stack.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
    scales = blocks.abs().amax((2, 4), keepdim=True).clamp_min(1e-30) / 448
    return (blocks / scales).to(torch.float8_e4m3fn), scales


def exact_on_fp8(weights: Weights) -> Experts:
    pairs = ((_fp8(part), part.shape) for part in weights.parts)
    return exact([(blocks.float() * scales).view(shape) for (blocks, scales), shape in pairs])


def ours_on_fp8(weights: Weights) -> Experts:
    (count, width, hidden), tensors = weights.parts[0].shape, {}
    for name, part in zip(("gate", "up", "down"), weights.parts):
        for expert, (blocks, scales) in enumerate(zip(*_fp8(part))):
            tensors[f"model.layers.0.mlp.experts.{expert}.{name}_proj.weight"] = blocks.view(part.shape[1:]).clone()
            tensors[f"model.layers.0.mlp.experts.{expert}.{name}_proj.weight_scale_inv"] = scales[:, 0, :, 0].clone()
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_attention_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        config = {"num_experts": count, "num_experts_per_tok": weights.top_k, **sizes}
        Path(folder, "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(tensors, f"{folder}/model.safetensors")
        return cpu.Checkpoint(folder).load(0)


def pytorch_int8(weights: Weights) -> Experts:
    """One scale for each row of weights and for each token, in PyTorch's integer product."""

    def quantise(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scales = rows.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
        return (rows / scales).round().to(torch.int8), scales

    def linear(matrix: tuple[torch.Tensor, torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
        values, scales = quantise(tokens)
        return torch._int_mm(values, matrix[0].T) * scales * matrix[1].T

    return _by_loop([[functools.partial(linear, quantise(w)) for w in part] for part in weights.parts])


@functools.cache
def _kt() -> tuple[Any, Any]:
    _package("kt_kernel")
    library = importlib.import_module("kt_kernel").kt_kernel_ext
    # Its calling thread spins, and so takes a core too.
    return library, library.CPUInfer(max(1, torch.get_num_threads() - 1))


def kt(name: str, weights: Weights) -> Experts:
    (library, threads), (count, width, hidden), chunk = _kt(), weights.parts[0].shape, 512
    parts, slots = [part.bfloat16() for part in weights.parts], torch.arange(count)
    config = library.moe.MOEConfig(count, weights.top_k, hidden, width, 0)
    config.max_len, config.pool = chunk, threads.backend_
    config.gate_proj, config.up_proj, config.down_proj = (part.data_ptr() for part in parts)
    layer = getattr(library.moe, f"{name}_MOE")(config)
    threads.submit(layer.load_weights_task(slots.data_ptr()))
    threads.sync()

    def run(tokens: torch.Tensor, ids: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(tokens, dtype=torch.bfloat16)
        for tensors in zip(*(tensor.split(chunk) for tensor in (ids, factors, tokens.bfloat16(), result))):
            length = torch.tensor([len(tensors[0])], dtype=torch.int32)
            layer.forward(length.data_ptr(), weights.top_k, *(tensor.data_ptr() for tensor in tensors), False)
        return result.float()

    return run


def _all() -> dict[str, Callable[[Weights], Experts]]:
    found: dict[str, Callable[[Weights], Experts]] = {}
    for quant in ("int8", "int4"):
        found[f"tiletune {quant}"] = functools.partial(ours, quant)
    for name in ("Q8_0", "Q6_K", "Q4_K", "Q4_0", "MXFP4"):
        found[f"ggml {name}"] = functools.partial(ggml, gguf.GGMLQuantizationType[name])
        found[f"tiletune on {name}"] = functools.partial(ours_on_gguf, gguf.GGMLQuantizationType[name])
    found |= {"f32 on FP8": exact_on_fp8, "tiletune on FP8": ours_on_fp8, "PyTorch int8": pytorch_int8}
    return found | {f"kt {name}": functools.partial(kt, name) for name in ("AMXInt8", "AMXInt4_1")}


CONTESTANTS = _all()
