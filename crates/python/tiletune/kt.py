"""The CPU expert layer in the place of kt-kernel's `KTMoEWrapper`, for inference.

    PYTHONPATH=$(python -m tiletune.kt) sglang serve MODEL --kt-weight-path MODEL --kt-num-gpu-experts 32 ...

`weight_path` is the model as published, or a GGUF of it, and not a folder that kt-kernel's converter wrote. Tuned
tables come from the folder in `TILETUNE_DIR`, if it is set.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from . import _library
from .cpu import Checkpoint, ClampedSwiglu, Error, Layer, Options, Pool

__all__ = ["KTMoEWrapper"]

#: The methods that ask for quantising. All others name the checkpoint's own format, which it tells by itself.
_QUANTS = {"AMXINT4": "int4", "MOE_INT4": "int4", "AMXINT8": "int8", "MOE_INT8": "int8"}


@functools.cache
def _pool(threads: int | None, across_nodes: bool) -> Pool:
    return Pool(threads, across_nodes=across_nodes)


@functools.lru_cache(maxsize=1)
def _checkpoint(path: str) -> Checkpoint:
    return Checkpoint(path)


@functools.cache
def _buffers(tokens: int, hidden: int, top_k: int, dtype: torch.dtype, pinned: bool) -> list[torch.Tensor]:
    """The input, ids, weights and output on the host. All layers take turns on them, and graphs keep their places."""
    parts = ((hidden, dtype), (top_k, torch.int64), (top_k, torch.float32), (hidden, dtype))
    with torch.inference_mode(False):
        return [torch.empty(tokens, width, dtype=kind, device="cpu", pin_memory=pinned) for width, kind in parts]


@functools.cache
def _launch_host_function() -> Any:
    launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
    launch.argtypes = [ctypes.c_void_p] * 3
    return launch


def _in_turn(name: str, call: _library.Call, device: torch.device, stream: int | None) -> None:
    """Has a function of the library called once the stream gets there."""
    if device.type == "cpu":
        _library.function(name)(call)
    elif status := _launch_host_function()(stream, _library.function(name), ctypes.addressof(call)):
        raise RuntimeError(f"cuLaunchHostFunc failed with status {status}")


class KTMoEWrapper:
    """The routed experts of one layer that are not on the GPU.

    Those are the ones from `num_gpu_experts` on, or the ones that `gpu_experts_mask` leaves false when the weights
    are loaded. No expert is deferred to the next layer, whatever `max_deferred_experts_per_token` allows.
    """

    def __init__(
        self,
        layer_idx: int,
        num_experts: int,
        num_experts_per_tok: int,
        hidden_size: int,
        moe_intermediate_size: int,
        gpu_experts_mask: torch.Tensor | None = None,
        cpuinfer_threads: int | None = None,
        threadpool_count: int = 1,
        weight_path: str = "",
        chunked_prefill_size: int = 4096,
        cpu_save: bool = False,
        max_deferred_experts_per_token: int | None = None,
        method: str = "AMXINT4",
        numa_nodes: Sequence[int] | None = None,
        mode: str = "inference",
        num_gpu_experts: int = 0,
        *,
        swiglu_limit: float = 0.0,
        swiglu_alpha: float = 0.0,
    ) -> None:
        if mode != "inference" or cpu_save:
            raise Error("this stand-in only serves: it neither trains nor writes kt-kernel's files")
        if numa_nodes is not None and list(numa_nodes) != list(range(threadpool_count)):
            raise Error("this stand-in uses the nodes that the process may; choose them with numactl")
        mask = torch.arange(num_experts) < num_gpu_experts if gpu_experts_mask is None else gpu_experts_mask
        self.layer_idx, self.weight_path, self.method = layer_idx, weight_path, method
        self.gpu_experts_mask, self.num_gpu_experts = mask, int(mask.sum())
        self._sizes = [num_experts, hidden_size, moe_intermediate_size, num_experts_per_tok]
        self._pool = _pool(cpuinfer_threads, threadpool_count > 1)
        self._max_len = chunked_prefill_size if chunked_prefill_size > 0 else Options.max_len
        self._activation: Any = "silu"
        if swiglu_limit or swiglu_alpha:
            self._activation = ClampedSwiglu(swiglu_alpha or 1.0, swiglu_limit or 1e30, float(bool(swiglu_alpha)))
        self._layer: Layer | None = None
        # A captured graph keeps a call's address, so none is ever dropped.
        self._calls: dict[tuple[int, int], _library.Call] = {}

    def load_weights(self, physical_to_logical_map_cpu: torch.Tensor) -> None:
        """Loads this layer from `weight_path`, with the activation that the checkpoint names."""
        options = self._options(physical_to_logical_map_cpu)
        self._take(_checkpoint(self.weight_path).load(self.layer_idx, _QUANTS.get(self.method), options))

    def load_weights_from_tensors(
        self,
        gate_proj: torch.Tensor,
        up_proj: torch.Tensor,
        down_proj: torch.Tensor,
        physical_to_logical_map_cpu: torch.Tensor,
    ) -> None:
        """Quantises stacked weights, and keeps no copy of them."""
        parts = gate_proj, up_proj, down_proj, self._sizes[3], _QUANTS.get(self.method, "int8")
        options = self._options(physical_to_logical_map_cpu)
        self._take(Layer.from_tensors(*parts, activation=self._activation, options=options))

    def submit_forward(
        self, hidden_states: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, cuda_stream: int | None
    ) -> None:
        """Starts the layer once the current stream, `cuda_stream`, has the inputs. `sync_forward` must come next."""
        call, buffers = self._prepare(hidden_states)
        for buffer, tensor in zip(buffers, (hidden_states, topk_ids, topk_weights)):
            buffer.copy_(tensor.detach().reshape(buffer.shape).to(buffer.dtype), non_blocking=True)
        _in_turn("start", call, hidden_states.device, cuda_stream)

    def sync_forward(self, hidden_states: torch.Tensor, cuda_stream: int | None) -> torch.Tensor:
        """Has the stream wait for the layer, and gives its `[tokens, hidden]` result on the input's device."""
        call, buffers = self._prepare(hidden_states)
        _in_turn("wait", call, hidden_states.device, cuda_stream)
        return buffers[3].to(hidden_states.device, non_blocking=True, copy=True)

    def forward(
        self, hidden_states: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, cuda_stream: int | None
    ) -> torch.Tensor:
        self.submit_forward(hidden_states, topk_ids, topk_weights, cuda_stream)
        return self.sync_forward(hidden_states, cuda_stream)

    @staticmethod
    def set_capture_batch_sizes(capture_bs: Sequence[int]) -> None:
        """Nothing to do: the buffers of every batch size stay where they are."""

    def _options(self, expert_map: torch.Tensor) -> Options:
        skipped = self.gpu_experts_mask.nonzero().flatten().tolist()
        return Options(self._pool, self._max_len, expert_map.tolist(), skipped)

    def _take(self, layer: Layer) -> None:
        sizes = [layer.experts, layer.hidden, layer.intermediate, layer.top_k]
        if sizes != self._sizes:
            raise Error(f"the weights' experts, hidden size, width and top-k are {sizes}, not {self._sizes}")
        if self._calls:
            raise Error("the layer has run, and a captured graph may still hold its weights")
        if folder := os.environ.get("TILETUNE_DIR"):
            layer.load_tuned(folder)
        self._layer = layer

    def _prepare(self, hidden_states: torch.Tensor) -> tuple[_library.Call, list[torch.Tensor]]:
        layer, tokens, pinned = self._layer, hidden_states.shape[:-1].numel(), hidden_states.is_cuda
        if layer is None:
            raise Error("load_weights has not been called")
        if hidden_states.shape[-1] != layer.hidden:
            raise Error(f"a token has {hidden_states.shape[-1]} values, but must have {layer.hidden}")
        room = 1 << (tokens - 1).bit_length() if tokens > self._max_len else self._max_len
        buffers = _buffers(room, layer.hidden, layer.top_k, hidden_states.dtype, pinned)
        key = tokens, buffers[0].data_ptr()
        if key not in self._calls:
            self._calls[key] = layer._call(tokens, *buffers)
        return self._calls[key], [buffer[:tokens] for buffer in buffers]


if __name__ == "__main__":
    print(Path(__file__).with_name("stand_in"))
