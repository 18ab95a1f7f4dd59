"""Finds a server's calls of DeepGEMM's functions in its source, and holds them against our signatures."""

import ast
import inspect
from importlib.util import find_spec
from pathlib import Path

from moe_kernels import deep_gemm


def _keywords(node, tree):
    """Those that `**node` may hold: from literals, and from what the function `tree` puts into a variable."""
    if isinstance(node, ast.IfExp):
        return _keywords(node.body, tree) | _keywords(node.orelse, tree)
    if isinstance(node, ast.Dict):
        return {key.value for key in node.keys if isinstance(key, ast.Constant)}
    if isinstance(node, ast.Call):
        return {keyword.arg for keyword in node.keywords if keyword.arg}
    found = set()
    for statement in ast.walk(tree) if isinstance(node, ast.Name) else ():
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if ast.unparse(target) == node.id and not isinstance(statement.value, ast.Name):
                found |= _keywords(statement.value, tree)
            elif isinstance(target, ast.Subscript) and ast.unparse(target.value) == node.id:
                found.add(getattr(target.slice, "value", None))
    return found


def _names_in(tree, homes):
    """What the file calls each of our functions."""
    names = {f"{module}.{name}": name for module in ("deep_gemm", "dg", "self.dg") for name in deep_gemm.__all__}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in homes:
            names |= {alias.asname or alias.name: alias.name for alias in node.names if homes[node.module](alias.name)}
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).endswith("_impl"):
            texts = [part.value for part in ast.walk(node.value) if isinstance(part, ast.Constant)]
            names |= {ast.unparse(node.targets[0]): text for text in texts if text in deep_gemm.__all__}
    return names


def misfits(package, wrappers=None):
    """The functions that are called, and the arguments that ours would refuse.

    `wrappers` is a module whose GEMMs hand on their arguments. Other makers' GPUs have a DeepGEMM of their own.
    """
    root = Path(find_spec(package).origin).parent
    homes = {"deep_gemm": deep_gemm.__all__.__contains__, wrappers: lambda name: "_gemm_nt" in name}
    called, refused = set(), set()
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).parts
        if {"test", "third_party", "hardware_backend"} & set(parts) or "deep_gemm" not in (text := path.read_text()):
            continue
        names = _names_in(tree := ast.parse(text), homes)
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        for scope, call in ((function, node) for function in functions for node in ast.walk(function)):
            if isinstance(call, ast.Call) and (name := names.get(ast.unparse(call.func))):
                called.add(name)
                parameters = list(inspect.signature(getattr(deep_gemm, name)).parameters)
                positional = sum(not isinstance(argument, ast.Starred) for argument in call.args)
                refused |= {(name, place) for place in range(len(parameters), positional)}
                for keyword in call.keywords:
                    given = {keyword.arg} if keyword.arg else _keywords(keyword.value, scope)
                    refused |= {(name, word) for word in given - set(parameters[positional:])}
    return called, refused
