"""The shared library, loaded on first use."""

from __future__ import annotations

import ctypes
import functools
import json
import weakref
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any


class Error(ValueError):
    """The library refused something. The message says why."""


class Call(ctypes.Structure):
    """As `Call` in `call.rs`."""

    _fields_ = (
        *((name, c_size_t) for name in ("layer", "tokens", "input", "ids", "weights", "output")),
        ("float", c_uint32),
        ("wide_ids", c_bool),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "reply": (c_char_p,),
    "pool": (c_void_p, c_size_t, c_bool),
    "checkpoint": (c_void_p, c_char_p),
    "layer": (c_void_p, c_void_p, c_char_p, c_void_p, c_char_p),
    "load_expert": (c_int32, c_void_p, c_size_t, c_uint32, c_size_t * 6),
    "load_tuned": (c_int32, c_void_p, c_char_p),
    "save": (c_int32, c_void_p, c_char_p),
    "forward": (c_int32, ctypes.POINTER(Call)),
    "start": (None, ctypes.POINTER(Call)),
    "wait": (None, ctypes.POINTER(Call)),
    "free_pool": (None, c_void_p),
    "free_checkpoint": (None, c_void_p),
    "free_layer": (None, c_void_p),
}


@functools.cache
def function(name: str) -> Any:
    file = Path(__file__).with_name("libtiletune_cpu.so")
    if not file.exists():
        raise ImportError(f"{file} is missing; `cargo xtask wheel` builds a wheel that has it")
    found = ctypes.CDLL(str(file))[f"tiletune_{name}"]
    found.restype, *found.argtypes = _SIGNATURES[name]
    return found


def run(name: str, *arguments: Any) -> int:
    if any(isinstance(text, bytes) and b"\0" in text for text in arguments):
        raise Error("a path cannot hold a null byte")
    result: int | None = function(name)(*arguments)
    if result is None or result == -1:
        raise Error(function("reply")().decode())
    return result


def make(owner: object, name: str, *arguments: Any) -> int:
    """A handle that is freed with `owner`."""
    handle = run(name, *arguments)
    # A stream may still call into a layer while the interpreter ends.
    weakref.finalize(owner, function(f"free_{name}"), handle).atexit = False
    return handle


def numbers() -> list[int]:
    """What the library said of the handle that this thread made last."""
    return list(json.loads(function("reply")()))
