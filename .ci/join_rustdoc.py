"""Joins a folder of rustdoc JSON files into one crate, with a module for each, and prints it.

cargo-semver-checks reads one crate at a time, so it takes an item that has moved to another crate and is re-exported
for one that is gone. In the joined crate it follows the re-export, and checks the item.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The keys whose numbers are ids of items.
ID_KEYS = {"id", "items", "impls", "implementations", "fields", "variants", "tuple", "parent"}

ids: dict[object, int] = {"root": 0}
crate_ids: dict[str, int] = {}


def renumbered(value: Any, new_id: Callable[[int], int], is_id: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: renumbered(inner, new_id, key in ID_KEYS) for key, inner in value.items()}
    if isinstance(value, list):
        return [renumbered(inner, new_id, is_id) for inner in value]
    return new_id(value) if is_id and isinstance(value, int) else value


def add(joined: dict[str, Any], name: str, crate: dict[str, Any], ours: set[str]) -> int:
    """Adds a crate's items, and gives the id of its module."""

    def new_id(old: int) -> int:
        # Every crate knows an item by the path of its definition.
        summary = crate["paths"].get(str(old))
        return ids.setdefault((summary["kind"], *summary["path"]) if summary else (name, old), len(ids))

    def new_crate_id(old: int) -> int:
        outside = crate["external_crates"].get(str(old))
        if outside is None or outside["name"] in ours:
            return 0
        number = crate_ids.setdefault(outside["name"], len(crate_ids) + 1)
        joined["external_crates"][number] = outside
        return number

    for old, summary in crate["paths"].items():
        joined["paths"][new_id(int(old))] = summary | {"crate_id": new_crate_id(summary["crate_id"])}
    for old, item in crate["index"].items():
        if item["crate_id"] == 0 or new_id(int(old)) not in joined["index"]:
            changes = {"crate_id": new_crate_id(item["crate_id"]), "links": {}}
            joined["index"][new_id(int(old))] = renumbered(item, new_id) | changes
    joined["index"][new_id(crate["root"])]["inner"]["module"]["is_crate"] = False
    return new_id(crate["root"])


def main() -> None:
    crates = {path.stem: json.loads(path.read_text()) for path in sorted(Path(sys.argv[1]).glob("*.json"))}
    facade = crates["tiletune"]
    joined = facade | {"root": 0, "index": {}, "paths": {}, "external_crates": {}}
    modules = [add(joined, name, crate, set(crates)) for name, crate in crates.items()]
    # A hidden crate promises only what the others re-export.
    modules = [module for module in modules if {"other": "#[doc(hidden)]"} not in joined["index"][module]["attrs"]]
    inner = {"module": {"is_crate": True, "items": modules, "is_stripped": False}}
    joined["index"][0] = facade["index"][str(facade["root"])] | {"id": 0, "name": "all", "links": {}, "inner": inner}
    joined["paths"][0] = {"crate_id": 0, "path": ["all"], "kind": "module"}
    sys.stdout.write(json.dumps(joined))


if __name__ == "__main__":
    main()
