"""Following a save folder's record of where the native kernels won, as a server loads its model."""

from __future__ import annotations

import collections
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

    def follow(self, modules: Iterable[Any], offers: Callable[[Any], Iterable[Offer]]) -> list[str]:
        """Hooks the layers that won and pass a trial, logs one line, and says what it took. It raises nothing."""
        taken: list[str] = []
        left: collections.Counter[str] = collections.Counter()
        try:
            choices, kinds = self.read(), collections.defaultdict(list)
            for module in modules:
                try:
                    for offer in offers(module):
                        kinds[offer.layer, offer.rival].append(offer)
                except Exception as error:
                    left[f"{type(module).__name__} ({reason(error)})"] += 1
            for kind, alike in kinds.items():
                try:
                    with torch.no_grad():
                        gate = self.gate(choices.get(kind), alike[0])
                    for offer in alike:
                        offer.take(gate)
                except Exception as error:
                    left[f"{kind[0]} ({reason(error)})"] += len(alike)
                else:
                    spans = ", ".join(f"{least}-{most}" for least, most in gate.spans)
                    taken.append(f"{len(alike)} x {kind[0]} from {kind[1]} at {spans} tokens")
        except Exception as error:
            say(self.engine, f"took nothing by {self.path}: {reason(error)}")
            return taken
        took = f"by the choices loaded from {self.path}, took {'; '.join(taken)}"
        rest = "; ".join(f"{count} x {what}" for what, count in left.items()) or "no layer that it has a kernel for"
        say(self.engine, f"{took if taken else f'took nothing by {self.path}'}. Left {rest}")
        return taken


def reason(error: Exception) -> str:
    return (str(error) if isinstance(error, (Left, Error)) else f"{type(error).__name__}: {error}")[:300]
