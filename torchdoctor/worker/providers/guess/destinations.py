"""Where a constructor passes an argument on. That tells what it is, when its name does not."""

import ast
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torchdoctor.source import syntax
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.tracing import sites

MAX_DEPTH = 4
# The parameters of torch's layers for which an ordinary width would make no sense, the most demanding first.
TELLING = ("p", "dropout", "num_heads", "nhead", "kernel_size", "stride", "dilation", "padding", "num_layers")


def reached(name: str, tree: ast.AST, namespace: dict[str, Any]) -> set[str]:
    """The parameters of library code that it is given as, through the user's own classes and functions."""
    found = set(_reached(name, tree, namespace, MAX_DEPTH))
    return {"num_layers"} if found == {"range"} else found  # a loop also runs over a width, to fill a table


def _reached(name: str, tree: ast.AST, namespace: dict[str, Any], depth: int) -> Iterator[str]:
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call) and depth):
        given = [*enumerate(call.args), *((keyword.arg, keyword.value) for keyword in call.keywords)]
        if not (keys := [key for key, value in given if syntax.last_name(value) == name]):
            continue
        if syntax.dotted(call.func) == "range":
            yield "range"
        elif callable(callee := _looked_up(call.func, namespace)):
            names = dict(enumerate(signatures.signature_of(callee).parameters))
            for parameter in (str(names.get(key, key)) for key in keys):  # type: ignore[arg-type]
                yield from _inside(callee, parameter, depth)


def _inside(callee: Callable[..., Any], parameter: str, depth: int) -> Iterator[str]:
    if not sites.is_users(signatures.file_of(callee)):
        return iter([parameter])
    return _reached(parameter, signatures.source_tree(callee), vars(sys.modules.get(callee.__module__, sys)), depth - 1)


def _looked_up(node: ast.expr, namespace: dict[str, Any]) -> Any:
    root, *attributes = (syntax.dotted(node) or "").split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), attributes, namespace.get(root))
