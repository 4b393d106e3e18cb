"""names.py PACKAGE SCRIPT: which of a script's imports from an engine, and keywords to them, the engine lacks."""

import ast
import json
import sys
from pathlib import Path

package, script = Path(sys.argv[1]), ast.parse(Path(sys.argv[2]).read_text("utf-8"))


def module(name):
    base = package.joinpath(*name.split(".")[1:])
    return next((file for file in (base.with_suffix(".py"), base / "__init__.py") if file.is_file()), None)


def definition(name, wanted):
    """The function, class or constant, through any re-export."""
    for node in ast.parse(module(name).read_text("utf-8")).body if module(name) else []:
        assigned = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        if wanted in (getattr(node, "name", None), getattr(assigned, "id", None)):
            return node
        if isinstance(node, ast.ImportFrom) and any(alias.name == wanted for alias in node.names):
            return definition(node.module, wanted)
    return None


def parameters(node):
    functions = [node, *(each for each in node.body if getattr(each, "name", None) == "__init__")]
    lists = [each.args.args + each.args.kwonlyargs for each in functions if isinstance(each, ast.FunctionDef)]
    fields = {
        each.target.id for each in node.body if isinstance(each, ast.AnnAssign) and isinstance(node, ast.ClassDef)
    }
    return fields | {argument.arg for arguments in lists for argument in arguments}


imported, modules, found = {}, {}, {}
for node in script.body:
    if isinstance(node, ast.ImportFrom) and not node.level and node.module.split(".")[0] == package.name:
        for alias in node.names:
            if module(whole := f"{node.module}.{alias.name}"):
                modules[alias.asname or alias.name] = whole
            else:
                imported[alias.name] = definition(node.module, alias.name)
                found[alias.name] = imported[alias.name] is not None
for call in (node for node in ast.walk(script) if isinstance(node, ast.Call)):
    # A callee is an imported name, or one of several names in an imported module.
    parts = list(ast.walk(call.func))
    inside = [modules[part.id] for part in parts if isinstance(part, ast.Name) and part.id in modules]
    spellings = [part.attr for part in parts if isinstance(part, ast.Attribute)]
    spellings += [part.value for part in parts if isinstance(part, ast.Constant) and part.value]
    callee = imported.get(ast.unparse(call.func))
    if inside and not (isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Call)):
        callee = next(filter(None, (definition(inside[0], spelling) for spelling in spellings)), None)
        found[ast.unparse(call.func)] = callee is not None
    for keyword in (keyword.arg for keyword in call.keywords if callee and keyword.arg):
        found[f"{callee.name}({keyword}=)"] = keyword in parameters(callee)
json.dump({"checked": len(found), "missing": [name for name, there in found.items() if not there]}, sys.stdout)
