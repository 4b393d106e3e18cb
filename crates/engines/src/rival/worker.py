"""Asks an installed engine which kernel it runs for a layer, and times it beside the tuned Triton one or ours.

Requests and answers are JSON lines; `mod.rs` has their fields. Layers are the engine's own classes, built under the
server's own flags, so the choice of kernel and the work around it are the engine's.
"""

from __future__ import annotations

import gc
import json
import os
import select
import signal
import sys
import traceback
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from side import Side

Json = dict[str, Any]


class Worker:
    def __init__(self) -> None:
        self.untouched: Side

    def open(self, engine: str, model: str, flags: list[str]) -> Json:
        if engine == "sglang":
            from sglang_side import SglangSide

            self.untouched = SglangSide(model, flags)
        elif engine == "vllm-omni":
            from omni_side import OmniSide

            self.untouched = OmniSide(model, flags)
        else:
            from vllm_side import VllmSide

            self.untouched = VllmSide(model, flags)
        return {"opened": {}}

    def ask(self, layer: Json) -> Json:
        with self.untouched.in_force():
            return {"kernel": self.untouched.build(layer).kernel}

    def race(self, layer: Json, flag: list[str], table: Json, down_table: Json | None, batches: list[Any]) -> Json:
        from timer import Entrant, race

        try:
            tuned = type(self.untouched)(self.untouched.model, self.untouched.flags + flag)
            tuned.tables = table, down_table
            with tuned.in_force():
                kernel = tuned.build(layer).kernel
        except (ValueError, NotImplementedError) as error:
            return {"refused": describe(error)}
        if not kernel["reads_file"]:
            return {"refused": f"the engine then runs {kernel['name']}, which reads no file"}
        entrants = [Entrant(side, layer) for side in (self.untouched, tuned)]
        heats = [race(entrants, layer, tokens, turns) for tokens, turns in batches]
        if not tuned.was_read:
            return {"refused": "the engine then reads no file"}
        return {"raced": heats}

    def race_native(self, **fields: Any) -> Json:
        from native import race

        return race(self.untouched, **fields)


def describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    words = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {words} (in {os.path.basename(frame.filename)}, line {frame.lineno})"


def end_with_parent() -> None:
    """Forks a watcher that ends this process and its compilers once standard input closes, whatever they are doing."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    if os.fork() == 0:
        os.close(1)
        os.close(2)
        hangup = select.poll()
        hangup.register(0, 0)
        hangup.poll()
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    end_with_parent()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The engines log to standard output.
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
        SGLANG_JIT_DEEPGEMM_PRECOMPILE="0",  # It would compile for every batch size there is.
    )
    worker = Worker()
    for line in sys.stdin:
        [(name, fields)] = json.loads(line).items()
        try:
            answer = json.dumps(getattr(worker, name)(**fields), allow_nan=False)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            answer = json.dumps({"failed": describe(error)})
        if torch := sys.modules.get("torch"):
            gc.collect()
            torch.cuda.empty_cache()
        print(answer, file=answers)


if __name__ == "__main__":
    main()
