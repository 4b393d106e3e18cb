"""Runs parts of an engine's package with neither torch nor a GPU.

A module's names are defined one by one, as they are used. An import is followed only into the modules that are named;
whatever else is asked for is a stub, which is false, so that every optional feature is off.
"""

from __future__ import annotations

import ast
import builtins
import dis
import importlib
import re
import sys
import types
from pathlib import Path


class Stub:
    """Anything that has no bearing on a layer's shape."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments, **options):
        is_decorating = len(arguments) == 1 and not options and isinstance(arguments[0], (type, types.FunctionType))
        return arguments[0] if is_decorating else self

    def itself(self, *_):
        return self

    def no(self, *_):
        return False

    __getitem__ = __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __floordiv__ = itself
    __pow__ = __rpow__ = __rtruediv__ = __or__ = __ror__ = __neg__ = __enter__ = itself
    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = __exit__ = __instancecheck__ = no
    __setattr__ = __delattr__ = __setitem__ = no

    def __iter__(self):
        """Empty, unless it is being unpacked."""
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        return iter([self] * count if dis.opname[operation] == "UNPACK_SEQUENCE" else [])

    def __int__(self):
        return 0

    def __mro_entries__(self, _):
        return ()


STUB = Stub()


class Loose(types.SimpleNamespace):
    """The attributes that are given, and a stub for any other."""

    def __getattr__(self, name):
        return getattr(STUB, name)


class Package:
    """`given` stands in for a name wherever it is used. `followed` are patterns of the real imports, MODULE:NAME."""

    def __init__(self, root: Path, followed: list[str], given: dict) -> None:
        self.root, self.followed, self.given, self.modules = root, re.compile("|".join(followed)), given, {}

    def __getitem__(self, place: str):
        module, name = place.split(":")
        return self.module(f"{self.root.name}.{module}")[name]

    def module(self, name: str) -> Module:
        if name not in self.modules:
            base = self.root.parent.joinpath(*name.split("."))
            self.modules[name] = Module(self, name, base / "__init__.py" if base.is_dir() else base.with_suffix(".py"))
        return self.modules[name]

    def imported(self, module: str, name: str):
        if name in self.given:
            return self.given[name]
        if module.split(".")[0] in sys.stdlib_module_names:
            return getattr(importlib.import_module(module), name)
        is_real = module.startswith(self.root.name) and self.followed.search(f"{module}:{name}")
        return self.module(module)[name] if is_real else STUB


class Module(dict):
    def __init__(self, package: Package, name: str, path: Path) -> None:
        # A class body asks the builtins, and not `__missing__`, for the globals that it lacks.
        super().__init__(__builtins__=self, __import__=self.import_within, __name__=__name__)
        self.package, self.nodes, self.starred = package, {}, []
        self.parent = name if path.name == "__init__.py" else name.rpartition(".")[0]
        for node in ast.parse(path.read_text("utf-8")).body:
            self.index(node)

    def index(self, node: ast.stmt) -> None:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            self.nodes[node.name] = node
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            self.nodes.setdefault(ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target), node)
        elif isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            self.starred.append(self.absolute(node.module, node.level))
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            self.nodes.update({alias.asname or alias.name.split(".")[0]: (node, alias.name) for alias in node.names})

    def absolute(self, module: str | None, level: int) -> str:
        start = self.parent.rsplit(".", level - 1)[0] if level else None
        return ".".join(part for part in (start, module) if part)

    def import_within(self, module, _globals=None, _locals=None, names=(), level=0):
        module = self.absolute(module, level)
        if not names:
            return importlib.import_module(module) if module in sys.stdlib_module_names else STUB
        return types.SimpleNamespace(**{name: self.package.imported(module, name) for name in names})

    def __missing__(self, name: str):
        node = self.nodes.get(name)
        if name in self.package.given:
            self[name] = self.package.given[name]
        elif node is None:
            owners = [module for module in map(self.package.module, self.starred) if name in module.nodes]
            self[name] = owners[0][name] if owners else getattr(builtins, name, STUB)
        elif not isinstance(node, tuple):
            exec(compile(ast.Module([node], []), f"{self.parent} {name}", "exec"), self)
        elif isinstance(node[0], ast.Import):
            self[name] = self.import_within(node[1])
        else:
            self[name] = self.package.imported(self.absolute(node[0].module, node[0].level), node[1])
        return self[name]
