"""When a file sets an environment variable that torch reads as it loads."""

import ast
import functools

from torchdoctor.source import reading, syntax

_LOAD_TORCH = ("torch", "lightning", "pytorch_lightning", "timm")


@functools.cache
def is_set_before_torch(file: str, variable: str) -> bool | None:
    """None if the file does not switch it on at all."""
    loaded = False
    for statement in reading.tree_or_empty(file).body:
        if any(_switches_on(node, variable) for node in ast.walk(statement)):
            return not loaded
        if isinstance(statement, ast.Import):
            loaded |= any(alias.name.startswith(_LOAD_TORCH) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            loaded |= (statement.module or "").startswith(_LOAD_TORCH)
    return None


def _switches_on(node: ast.AST, variable: str) -> bool:
    match node:
        case ast.Assign(targets=[ast.Subscript(slice=ast.Constant(value=name))], value=value):
            pass
        case ast.Call(func=function, args=[ast.Constant(value=name), value]):
            if syntax.last_name(function) not in ("setdefault", "putenv"):
                return False
        case _:
            return False
    return name == variable and not (isinstance(value, ast.Constant) and value.value == "0")
