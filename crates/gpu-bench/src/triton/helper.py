"""Finds an engine's Triton kernels and compiles them.

It imports neither torch nor the engine, and needs no GPU. Each command answers in JSON lines on standard output.

    probe                          what is installed beside this interpreter
    lift FOLDER FILES NAME...      the source and parameters of kernels, and what their launchers do with an entry
    serve                          compile jobs from standard input until it closes
"""

from __future__ import annotations

import ast
import importlib.util
import itertools
import json
import os
import re
import select
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

Json = dict[str, Any]


def package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def probe() -> Json:
    triton = package_folder("triton")
    stated = triton and re.search(r"__version__ = ['\"](.+?)['\"]", (triton / "__init__.py").read_text("utf-8"))
    folders = {name: package_folder(name) for name in ("vllm", "sglang", "vllm_omni", "tiletune")}
    return {
        "version": sys.version.split()[0],
        "triton_version": stated.group(1) if stated else None,
        "packages": {name: str(folder) for name, folder in folders.items() if folder},
        "search_path": [entry for entry in sys.path if os.path.isdir(entry)],
    }


def jit_decorator(node: ast.stmt) -> ast.expr | None:
    if isinstance(node, ast.FunctionDef):
        for decorator in node.decorator_list:
            if ast.unparse(decorator).startswith("triton.jit"):
                return decorator
    return None


def names(node: ast.AST, context: type = ast.Load) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def evaluate(node: ast.expr, known: Json) -> list[Json]:
    """The value of plain logic on constants and `known` names, as a list of one; empty for anything else."""
    plain = (ast.Constant, ast.Name, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp)
    if not names(node) <= set(known) or any(
        isinstance(n, ast.expr) and not isinstance(n, plain) for n in ast.walk(node)
    ):
        return []
    try:
        value = eval(compile(ast.Expression(node), "launcher", "eval"), {"__builtins__": {}}, known)
    except TypeError:
        return []
    return [{"value": value}] if value is None or isinstance(value, (int, float)) else []


def defaults(launcher: ast.FunctionDef) -> Json:
    """The values of a function's optional parameters, unless its body changes them."""
    arguments, changed = launcher.args, names(launcher, ast.Store)
    pairs = [*zip(reversed(arguments.args), reversed(arguments.defaults))]
    pairs += [(name, node) for name, node in zip(arguments.kwonlyargs, arguments.kw_defaults) if node]
    return {a.arg: found["value"] for a, node in pairs if a.arg not in changed for found in evaluate(node, {})}


def popped(text: str) -> Iterator[Json]:
    """The keys that some code takes out of an entry before a launch, and whether that is a `_down` file's entry."""
    for entry, key in re.findall(r"^[^#\n]*?(\w*config\w*)\.pop\(\s*['\"]([A-Z_0-9]+)['\"]", text, re.MULTILINE):
        yield {"key": key, "down": "down" in entry}


class Source:
    """One file of an engine, as text."""

    def __init__(self, path: Path, package: Path) -> None:
        self.path, self.package = path, package
        text = path.read_text("utf-8")
        self.lines, self.tree = text.split("\n"), ast.parse(text)
        self.body = self.tree.body
        self.kernels = {n.name: n for n in self.body if isinstance(n, ast.FunctionDef) and jit_decorator(n)}

    def text(self, node: ast.stmt | ast.expr) -> str:
        return "\n".join(self.lines[node.lineno - 1 : node.end_lineno])

    def module(self, node: ast.ImportFrom) -> Source | None:
        """The file that an import names, if it is in the same package."""
        parts = (node.module or "").split(".")
        if not node.level and parts[0] != self.package.name:
            return None
        base = self.path.parents[node.level - 1].joinpath(*parts) if node.level else self.package.joinpath(*parts[1:])
        files = [file for file in (base.with_suffix(".py"), base / "__init__.py") if file.is_file()]
        return Source(files[0], self.package) if files else None

    def collect(self, name: str, lifted: dict[str, str]) -> None:
        """Adds the jit function or constant of this name to `lifted`, with all that it uses."""
        if name in lifted or name in ("tl", "triton"):
            return
        kernel = self.kernels.get(name)
        decorator = kernel and jit_decorator(kernel)
        if kernel and decorator:
            lifted[name] = f"{self.text(decorator)}\n{self.text(kernel)}"
            for other in sorted(names(kernel)):
                self.collect(other, lifted)
            return
        for node in self.body:
            if isinstance(node, ast.ImportFrom) and any(a.name == name and not a.asname for a in node.names):
                if module := self.module(node):
                    module.collect(name, lifted)
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                if re.match(rf"{name}\b.*tl\.constexpr", self.text(node)):
                    lifted[name] = self.text(node)

    def launches(self, name: str) -> Iterator[tuple[ast.FunctionDef, ast.Call]]:
        """Each `kernel[grid](...)` that may launch this kernel, under its own name or another, and its function."""
        functions = {n.name: n for n in ast.walk(self.tree) if isinstance(n, ast.FunctionDef) and not jit_decorator(n)}
        # A launcher may get its kernel from a function that chooses one.
        users = {name} | {function.name for function in functions.values() if name in names(function)}
        for launcher in (function for function in functions.values() if users & names(function)):
            for call in ast.walk(launcher):
                if isinstance(call, ast.Call) and isinstance(call.func, ast.Subscript):
                    callee = ast.unparse(call.func.value)
                    if callee == name or callee in names(launcher, ast.Store):
                        yield launcher, call

    def given(self, name: str) -> dict[str, list[Json]]:
        """The parameters that every launch gives a value, each with its usual one if that can be read."""
        order = [argument.arg for argument in self.kernels[name].args.args]
        sites = []
        for launcher, call in self.launches(name):
            placed = itertools.takewhile(lambda node: not isinstance(node, ast.Starred), call.args)
            arguments = {**dict(zip(order, placed)), **{k.arg: k.value for k in call.keywords if k.arg}}
            known = defaults(launcher)
            sites.append({parameter: evaluate(node, known) for parameter, node in arguments.items()})
        common = [parameter for parameter in order if sites and all(parameter in site for site in sites)]
        return {p: sites[0][p] if all(site[p] == sites[0][p] for site in sites) else [] for p in common}

    def parameters(self, name: str) -> list[Json]:
        kernel, given = self.kernels[name], self.given(name)
        decorator = jit_decorator(kernel)
        keywords = decorator.keywords if isinstance(decorator, ast.Call) else []
        options = {k.arg: ast.literal_eval(k.value) for k in keywords if (k.arg or "").startswith("do_not_specialize")}
        plain, unaligned = options.get("do_not_specialize", []), options.get("do_not_specialize_on_alignment", [])
        first_default = len(kernel.args.args) - len(kernel.args.defaults)
        return [
            {
                "name": argument.arg,
                "constant": argument.annotation is not None and "constexpr" in ast.unparse(argument.annotation),
                "plain": argument.arg in plain or index in plain,
                "unaligned": argument.arg in unaligned or index in unaligned,
                "has_default": index >= first_default,
                "given": argument.arg in given,
                "usual": next(iter(given.get(argument.arg, [])), None),
            }
            for index, argument in enumerate(kernel.args.args)
        ]


def lift(package: Path, usual_names: list[str], wanted: list[str]) -> Json:
    """Lifts the first of `wanted`, and those of the others that stand in the same file.

    That file is sought under the first of `usual_names`, and then under any name. Files with the other names may call
    its launchers.
    """
    paths = sorted(Path(folder, file) for folder, _, files in os.walk(package) for file in files if file[-3:] == ".py")
    for path in sorted(paths, key=lambda path: path.name != usual_names[0]):
        if f"def {wanted[0]}(".encode() in path.read_bytes() and wanted[0] in (source := Source(path, package)).kernels:
            found = [name for name in wanted if name in source.kernels]
            lifted: dict[str, str] = {}
            for name in found:
                source.collect(name, lifted)
            parts = sorted(lifted.values(), key=lambda part: part.startswith("@"))
            launchers = {launcher.name: launcher for name in found for launcher, _ in source.launches(name)}
            callers = (other.read_text("utf-8") for other in paths if other.name in usual_names[1:] and other != path)
            texts = [*map(source.text, launchers.values()), *(t for t in callers if any(n in t for n in launchers))]
            return {
                "source": "\n\n\n".join(["import triton\nimport triton.language as tl", *parts]) + "\n",
                "functions": {name: source.parameters(name) for name in found},
                "popped": [key for text in texts for key in popped(text)] if launchers else None,
            }
    return {"error": f"no Triton kernel named {wanted[0]} under {package}"}


def end_with_parent(scratch: str) -> None:
    """Forks a watcher that kills this process, and any ptxas under it, once standard input closes.

    That is how tiletune gives up on a compile, and it also happens when tiletune is killed. A thread could not do it,
    since a compiler pass may hold the interpreter's lock for many seconds.
    """
    compiler = os.getpid()
    if os.getpgrp() != compiler:
        os.setpgid(0, 0)
    if os.fork():
        return
    try:
        os.setpgid(0, 0)
        os.close(1)
        os.close(2)
        hangup = select.poll()
        hangup.register(0, 0)
        hangup.poll()
        os.killpg(compiler, signal.SIGKILL)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def load(source: str, path: Path) -> ModuleType:
    path.write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compile_job(module: ModuleType, job: Json, cubin: Path) -> Json:
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def constant(value: Any) -> Any:
        return getattr(tl, value) if isinstance(value, str) else tuple(value) if isinstance(value, list) else value

    kernel = getattr(module, job["function"])
    signature, constants, hints = {}, {}, {}
    for index, (parameter, binding) in enumerate(zip(kernel.params, job["bindings"])):
        signature[parameter.name] = binding.get("type", "constexpr")
        if "type" not in binding:
            constants[parameter.name] = constant(binding["value"]) if "value" in binding else parameter.default
        elif binding["aligned"]:
            hints[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, hints)
    compiled = triton.compile(source, target=GPUTarget("cuda", job["arch"], 32), options=job["options"])
    facts = compiled.metadata
    if getattr(facts, "global_scratch_size", 0) > (128 if job.get("scratch") else 0):
        return {"error": "the kernel needs more of Triton's global scratch memory"}
    cubin.write_bytes(compiled.asm["cubin"])
    return {
        "cubin": str(cubin),
        "symbol": facts.name,
        "threads": facts.num_warps * 32,
        "shared_bytes": facts.shared,
        "scratch_pointers": sum(hasattr(facts, size) for size in ("global_scratch_size", "profile_scratch_size")),
        "descriptors": getattr(facts, "tensordesc_meta", None) or [],
    }


# How ptxas and LLVM fail when they are killed, or run out of memory or disk.
SHORTAGE = re.compile(
    r"error code (-(1|2|9|15|24|25)|137)\b|bad_alloc|[Oo]ut of memory|Memory allocation|No space left"
)


def describe(error: BaseException) -> str:
    """The root cause in one line. Triton's own messages run to pages."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    fatal = [line for line in lines if "fatal" in line or "`ptxas` " in line and "stderr" not in line]
    return f"{type(error).__name__}: {(fatal or lines or [''])[-1]}"[:300]


def serve() -> None:
    scratch = Path(tempfile.mkdtemp(prefix="tiletune-"))
    end_with_parent(str(scratch))
    os.nice(4)  # The search and the GPU worker must never wait for a core.
    replies: TextIO = os.fdopen(os.dup(1), "w", buffering=1)
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)  # Failed compiles print their whole input.
    os.dup2(silence, 2)
    tempfile.tempdir = str(scratch)
    os.environ.update(TRITON_CACHE_DIR=str(scratch / "cache"), TRITON_DISABLE_LINE_INFO="1")
    for variable in ("TRITON_INTERPRET", "TRITON_CACHE_MANAGER", "TRITON_DEBUG"):
        os.environ.pop(variable, None)
    try:
        import triton.runtime.cache

        # Triton hashes its own library, hundreds of megabytes, to name cache entries. We delete those at once.
        triton.runtime.cache.triton_key = lambda: "tiletune"
    except Exception as error:
        print(json.dumps({"error": describe(error)}), file=replies)
        return
    print("{}", file=replies)

    modules: dict[str, ModuleType] = {}
    for line in sys.stdin:
        job, start = json.loads(line), time.monotonic()
        try:
            if job["source"] not in modules:
                modules[job["source"]] = load(job["source"], scratch / f"lifted_{len(modules)}.py")
            reply = compile_job(modules[job["source"]], job, scratch / "kernel.cubin")
        except (OSError, MemoryError) as error:
            reply = {"error": describe(error), "passing": True}
        except Exception as error:
            reply = {"error": describe(error), "passing": bool(SHORTAGE.search(f"{error} {error.__cause__}"))}
        shutil.rmtree(scratch / "cache", ignore_errors=True)
        print(json.dumps({**reply, "compile_s": time.monotonic() - start}), file=replies)


def main(arguments: list[str]) -> None:
    if arguments[0] == "serve":
        serve()
    elif arguments[0] == "lift":
        print(json.dumps(lift(Path(arguments[1]), arguments[2].split(","), arguments[3:])))
    else:
        print(json.dumps(probe()))


if __name__ == "__main__":
    main(sys.argv[1:])
