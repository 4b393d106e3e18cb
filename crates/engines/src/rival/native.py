"""The native kernel beside the engine's, on the engine's own layer and through the plugin's own hook."""

from __future__ import annotations

import contextlib
import functools
from importlib.metadata import version
from typing import Any

import decoder
import torch
from side import Json, Side
from tiletune import _gpu
from tiletune._library import Error
from tiletune._plugins.offer import Gate, Left, Offer
from timer import MOST_COPIES, Runner, fill, filled, heat, l2_bytes


def offer_of(side: Side, layer: Json) -> tuple[Any, Any]:
    """A new copy of a layer, with random weights. For experts, the first is what was built."""
    if layer.get("packed"):
        built: Any = side.build(layer)
        fill(built.module, layer)
        with torch.device("cuda"):
            found = [offer.for_trial() for offer in built.packed_offers()]
    else:
        built = filled(side, layer) if layer["kind"] == "experts" else None
        found = side.offers(layer, lambda: built.runner if built else decoder.build(side, layer))
    if not found:
        raise Left("the engine runs this layer in a way that the plugin does not know")
    if layer["kind"] == "experts" and layer["quantised"] != found[0].is_quantised:
        raise Left("the model has experts in two formats, and the engine built the other")
    return built, found[0]


def copies(side: Side, layer: Json) -> list[tuple[Any, Offer]]:
    """Enough that each has left L2 before its turn comes again. A copy of 4-bit experts holds both sides' weights."""
    made, before = list[tuple[Any, Offer]](), torch.cuda.memory_allocated()
    enough = (5 if layer.get("packed") else 2.5) * l2_bytes()
    while torch.cuda.memory_allocated() - before < enough and len(made) < MOST_COPIES:
        made.append(offer_of(side, layer))
    return made


def call(offers: list[Offer], inputs: list[Any], turn: int) -> Any:
    return offers[turn % len(offers)].run(*inputs[turn % len(inputs)])


def race(side: Side, layer: Json, batches: list[Any], tables: str, cache_dir: str, release: str) -> Json:
    if version("tiletune") != release:
        return {"refused": f"the server's Python has tiletune {version('tiletune')}, and this is {release}"}
    _gpu.folders.tables, _gpu.folders.cache = tables, cache_dir
    with side.in_force(), contextlib.ExitStack() as hooks:
        try:
            offers, gate, heats = [offer for _, offer in copies(side, layer)], Gate(), []
            first = offers[0]
            for tokens, turns in batches:
                difference = first.difference([tokens])
                if difference > first.tolerance:
                    raise Left(f"at {tokens} tokens its output differs from that of {first.rival} by {difference:.2g}")
                for offer in offers:
                    hooks.callback(offer.take(gate))
                turn = functools.partial(call, offers, first.inputs(tokens, turns))
                sides = [Runner(turn, len(offers), around) for around in (contextlib.nullcontext, gate.opened)]
                heats.append(heat(sides, tokens, turns) | {"difference": difference})
                hooks.close()
        except (Left, Error) as why:
            return {"refused": str(why)}
    return {"tried": {"layer": first.layer, "rival": first.rival, "heats": heats}}
