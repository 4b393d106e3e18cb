"""Following a save folder's record of where the native kernels won, as a server loads its model."""

from __future__ import annotations

import collections
import functools
import hashlib
import json
import os
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, Callable

import torch

from .. import _gpu
from .._library import Error
from . import say
from .offer import Gate, Left, Offer

FORMAT = 1
# A trial has a decode step, and a ragged batch if the kernel may be given one so large.
RAGGED_TOKENS = 200


class Choices:
    """`choices.rs` writes the file."""

    def __init__(self, engine: str) -> None:
        self.engine, self.folder = engine, Path(os.environ["TILETUNE_DIR"])
        self.path = self.folder / "journal" / "choices.json"
        # For each kind of layer, its gate or why it has none.
        self.gates: dict[tuple[str, str], Gate | str] = {}
        self.taken: collections.Counter[str] = collections.Counter()
        self.left: collections.Counter[str] = collections.Counter()
        self.settled: set[Any] = set()

    def read(self) -> dict[tuple[str, str], Any]:
        record = json.loads(self.path.read_bytes())
        if record["format"] != FORMAT:
            raise Left(f"it has format {record['format']}, and this release reads {FORMAT}")
        here = {
            "engine": self.engine,
            "release": version(self.engine),
            "device": torch.cuda.get_device_name(),
            "tiletune": version("tiletune"),
        }
        own = [choice for choice in record["choices"] if choice["setting"] == here]
        if not own:
            raise Left(
                "nothing was raced on {engine} {release} and the {device}, by tiletune {tiletune}".format(**here)
            )
        if os.path.isdir(own[-1]["cache_dir"]):
            _gpu.folders.cache = own[-1]["cache_dir"]
        return {(choice["layer"], choice["rival"]): choice for choice in own}

    def gate(self, choice: Any, offer: Offer) -> Gate:
        if choice is None:
            raise Left(f"it was not raced against {offer.rival}")
        if not choice["spans"]:
            raise Left(f"{offer.rival} was as fast")
        for file, digest in choice["tables"].items():
            if not hashlib.sha256((self.folder / file).read_bytes()).hexdigest().startswith(digest):
                raise Left("its tables have changed since the race")
        least, most = choice["spans"][0][0], choice["spans"][-1][1]
        difference = offer.for_trial().difference(sorted({least, max(least, min(most, RAGGED_TOKENS))}))
        if difference > offer.tolerance:
            raise Left(f"in a trial the output differed from that of {offer.rival} by {difference:.2g}")
        return Gate([tuple(span) for span in choice["spans"]], self.engine)

    @functools.cached_property
    def record(self) -> dict[tuple[str, str], Any] | str:
        """Or why there is none."""
        try:
            return self.read()
        except Exception as error:
            return reason(error)

    def decide(self, record: dict[tuple[str, str], Any], offer: Offer) -> None:
        """The first layer of a kind stands trial for all."""
        kind = offer.layer, offer.rival
        if kind not in self.gates:
            try:
                self.gates[kind] = self.gate(record.get(kind), offer)
            except Exception as error:
                self.gates[kind] = reason(error)
        gate = self.gates[kind]
        if isinstance(gate, str):
            self.left[f"{offer.layer} ({gate})"] += 1
        else:
            offer.serve(gate)
            spans = ", ".join(f"{least}-{most}" for least, most in gate.spans)
            self.taken[f"{offer.layer} from {offer.rival} at {spans} tokens"] += 1

    def consider(self, modules: Iterable[Any], offers: Callable[[Any], Iterable[Offer]]) -> None:
        """Hooks the layers that won and pass a trial. It raises nothing."""
        if isinstance(self.record, str):
            return
        for module in [module for module in modules if module not in self.settled]:
            self.settled.add(module)
            try:
                with torch.no_grad():
                    for offer in offers(module):
                        self.decide(self.record, offer)
            except Exception as error:
                self.left[f"{type(module).__name__} ({reason(error)})"] += 1

    def follow(self, modules: Iterable[Any], offers: Callable[[Any], Iterable[Offer]]) -> list[str]:
        """Considers the rest of a model, logs one line, and says all that it took."""
        self.consider(modules, offers)
        if isinstance(self.record, str):
            say(self.engine, f"took nothing by {self.path}: {self.record}")
            return []
        taken, left = ([f"{count} x {what}" for what, count in own.items()] for own in (self.taken, self.left))
        took = f"by the choices loaded from {self.path}, took {'; '.join(taken)}"
        rest = "; ".join(left) or "no layer that it has a kernel for"
        say(self.engine, f"{took if taken else f'took nothing by {self.path}'}. Left {rest}")
        return taken


def reason(error: Exception) -> str:
    return (str(error) if isinstance(error, (Left, Error)) else f"{type(error).__name__}: {error}")[:300]
