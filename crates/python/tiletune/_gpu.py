"""The GPU's shared library: loading a kernel, and launching it on torch's current stream."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import struct
import sys
from ctypes import c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, Callable

import torch

from ._library import Error, load

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "reply": (c_char_p,),
    "prepare": (c_void_p, c_char_p),
    "workspace": (c_uint64, c_void_p, c_uint32),
    "launch": (c_int32, c_void_p, c_char_p),
}
_MOST_TOKENS = 1 << 30
# By the number of words after the stream and the workspace.
_PACKERS = [struct.Struct(f"{2 + words}Q").pack for words in range(16)]


@dataclasses.dataclass
class Folders:
    """Where kernels that are yet to be loaded find their tables and binaries."""

    tables: str | None
    cache: str


def _usual_cache() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tiletune"))


folders = Folders(os.environ.get("TILETUNE_DIR") or None, _usual_cache())


@functools.cache
def _function(name: str) -> Any:
    found = load("gpu")[f"tiletune_{name}"]
    found.restype, *found.argtypes = _SIGNATURES[name]
    return found


def _failure() -> Error:
    return Error(_function("reply")().decode())


class Kernel:
    """One layer's kernels on one device."""

    def __init__(self, device: int, request: str) -> None:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise Error("a shape's first call loads its kernels, so make that call before capturing a graph")
            torch.cuda.synchronize()  # It gives this thread the device's context.
            self._handle = _function("prepare")(request.encode())
        if self._handle is None:
            raise _failure()
        self._device, self._launch = device, _function("launch")
        self._workspace_bytes = functools.lru_cache(1 << 14)(functools.partial(_function("workspace"), self._handle))
        # Their public wrappers take several microseconds each.
        core = torch._C
        self._current_device, self._stream = core._cuda_getDevice, core._cuda_getCurrentRawStream
        self._allocate = core._cuda_cudaCachingAllocator_raw_alloc
        self._free = core._cuda_cudaCachingAllocator_raw_delete

    def launch(self, *words: int, borrow: Callable[[int], Any] | None = None, works: bool = True) -> None:
        """The first word counts the tokens. A launch that `works` in memory has it from `borrow`, or from torch."""
        if not 0 < words[0] <= _MOST_TOKENS:
            if words[0]:
                raise Error(f"{words[0]} tokens are too many for one launch")
            return
        if self._current_device() != self._device:
            with torch.cuda.device(self._device):
                return self.launch(*words, borrow=borrow, works=works)
        stream, pack = self._stream(self._device), _PACKERS[len(words)]
        size = works and self._workspace_bytes(words[0])
        if borrow or not size:
            workspace = borrow(size).data_ptr() if borrow else 0
            status = self._launch(self._handle, pack(stream, workspace, *words))
        else:
            workspace = self._allocate(size, stream)
            try:
                status = self._launch(self._handle, pack(stream, workspace, *words))
            finally:
                self._free(workspace)
        if status:
            raise _failure()


_loaded = functools.cache(Kernel)


def kernel(device: int, dtype: torch.dtype, **layer: object) -> Kernel:
    """`layer` has the fields of `Layer` in `prepare.rs`."""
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
    return _loaded(device, json.dumps(request))


def address(name: str, tensor: torch.Tensor, device: int) -> int:
    if tensor.get_device() != device:
        raise Error(f"{name} is on {tensor.device}, and x on cuda:{device}")
    if not tensor.is_contiguous():
        raise Error(f"{name} must be contiguous, and has the strides {tensor.stride()}")
    return tensor.data_ptr()  # type: ignore[no-any-return]


def expect(name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: int) -> int:
    """The address of a tensor that must be just so."""
    if tensor.dtype != dtype or tensor.shape != shape:
        raise Error(f"{name} must be {dtype} of {list(shape)}, and is {tensor.dtype} of {list(tensor.shape)}")
    return address(name, tensor, device)


def sizes(name: str, shape: torch.Size, axes: int) -> torch.Size:
    if len(shape) != axes or 0 in shape:
        raise Error(f"{name} must have {axes} axes and not be empty, and is {list(shape)}")
    return shape
