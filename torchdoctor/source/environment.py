"""The environment variables that a file sets, and that torch or its libraries read as they load."""

import ast
import functools
import os
import re
from collections.abc import Iterator

from torchdoctor.source import paths, reading, syntax

Variables = tuple[tuple[str, str], ...]
_LOAD_TORCH = ("torch", "lightning", "pytorch_lightning", "timm", "accelerate", "diffusers")
# CUDA's own, such as CUDA_VISIBLE_DEVICES, are read when a job first uses the GPU.
_READ_AT_IMPORT = re.compile(r"(PYTORCH|TORCH\w*|OMP|MKL|OPENBLAS|HF|TRANSFORMERS)_\w+")


@functools.cache
def _settings(file: str) -> list[tuple[str, str | None, bool]]:
    """Each name; its value, if that is a constant and always set; and whether torch has been imported by then."""
    found, loaded = [], False
    for statement in reading.tree_or_empty(file).body if paths.is_source(file) else ():
        for node in ast.walk(statement):
            is_sure = statement is node or getattr(statement, "value", None) is node
            for name, value in _assigned(node):
                text = value.value if isinstance(value, ast.Constant) and isinstance(value.value, str) else None
                if text != "0" or is_sure:
                    found.append((name, text if is_sure else None, loaded))
        if isinstance(statement, ast.Import):
            loaded |= any(alias.name.startswith(_LOAD_TORCH) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            loaded |= (statement.module or "").startswith(_LOAD_TORCH)
    return found


def set_before_torch(file: str) -> Variables:
    """Those that this process does not have already."""
    early = {name: value for name, value, is_late in _settings(file) if value and not is_late and "\0" not in value}
    return tuple(each for each in early.items() if _READ_AT_IMPORT.fullmatch(each[0]) and os.getenv(each[0]) != each[1])


def is_set_before_torch(file: str, variable: str) -> bool | None:
    """None if the file does not switch it on at all."""
    return next((not is_late for name, value, is_late in _settings(file) if name == variable and value != "0"), None)


def _assigned(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    match node:
        case ast.Assign(targets=targets, value=value):
            keys = (target.slice for target in targets if isinstance(target, ast.Subscript))
            yield from ((str(key.value), value) for key in keys if isinstance(key, ast.Constant))
        case ast.Call(func=function, args=[ast.Constant(value=str() as name), value]):
            verb = syntax.last_name(function)
            if verb == "putenv" or (verb == "setdefault" and name not in os.environ):
                yield name, value
