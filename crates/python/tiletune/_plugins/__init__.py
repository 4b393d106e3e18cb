"""The engines' entry points. Unless `TILETUNE_DIR` is set they import nothing and do nothing."""

import importlib
import os
import sys


def say(engine: str, words: str) -> None:
    print(f"tiletune in {engine}: {' '.join(words.split())}", file=sys.stderr, flush=True)


def _start(engine: str, module: str) -> None:
    if os.environ.get("TILETUNE_DIR"):
        try:
            importlib.import_module(f"{__name__}.{module}").start()
        except Exception as error:
            say(engine, f"took nothing, since this release is not as the plugin expects: {error!r}")


def start_in_vllm() -> None:
    _start("vllm", "in_vllm")


def start_in_sglang() -> None:
    _start("sglang", "in_sglang")


def start_in_omni() -> None:
    _start("vllm-omni", "in_omni")
