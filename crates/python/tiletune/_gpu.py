"""Loading a layer's kernels through the extension module, which is imported only then, since it needs the driver."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any, Callable, NamedTuple

import torch

from ._library import Error


@dataclasses.dataclass
class Folders:
    """Where kernels that are yet to be loaded find their tables and binaries."""

    tables: str | None
    cache: str


def _usual_cache() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tiletune"))


folders = Folders(os.environ.get("TILETUNE_DIR") or None, _usual_cache())


class Torch(NamedTuple):
    """What a launch calls. These are what torch's own compiled code uses; their public wrappers take microseconds."""

    tensor: type
    dtypes: tuple[torch.dtype, ...]
    exchange_device: Callable[[int], int]
    stream: Callable[[int], int]
    empty_strided: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
    allocate: Callable[[int, int], int]
    free: Callable[[int], None]


def made_types(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """As `Made` in `call.rs`."""
    return dtype, torch.float8_e4m3fn, torch.float32, torch.uint8


@functools.cache
def _load(device: int, dtype: torch.dtype, request: str) -> Any:
    core, native = torch._C, importlib.import_module("._native", __package__)
    functions = Torch(
        torch.Tensor,
        made_types(dtype),
        core._cuda_exchangeDevice,
        core._cuda_getCurrentRawStream,
        core._dynamo.guards._empty_strided_cuda,
        core._cuda_cudaCachingAllocator_raw_alloc,
        core._cuda_cudaCachingAllocator_raw_delete,
    )
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise Error("a shape's first call loads its kernels, so make that call before capturing a graph")
        torch.cuda.synchronize()  # It gives this thread the device's context.
        loaded = native.Kernel(request, device, functions)
    if loaded.lender:
        words = f"tiletune has no table for this GPU, and takes the {loaded.lender}'s; `tiletune tune` makes one"
        warnings.warn(words, stacklevel=1)
    return loaded


def kernel(device: int, dtype: torch.dtype, **layer: object) -> Any:
    """A `Kernel` of `operators.rs`. `layer` has the fields of `Layer` in `prepare.rs`."""
    if dtype not in (torch.bfloat16, torch.float16):
        raise Error(f"activations are torch.bfloat16 or torch.float16, and these are {dtype}")
    if device < 0:
        raise Error("x is not on a CUDA device")
    request = {
        "layer": layer,
        "fp16": dtype == torch.float16,
        "tables": folders.tables,
        "cache_dir": folders.cache,
        "python_path": [entry for entry in sys.path if entry.isprintable()],
    }
    return _load(device, dtype, json.dumps(request))
