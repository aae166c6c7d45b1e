"""What a class or function takes, and where it is written."""

import ast
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torchdoctor.source import reading, syntax

_Parameter = inspect.Parameter


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.Signature()


def required(function: Callable[..., Any]) -> list[_Parameter]:
    variadic = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
    return [p for p in signature_of(function).parameters.values() if p.default is p.empty and p.kind not in variadic]


def _code_of(value: Any) -> Any:
    function = value if inspect.isroutine(value) else next(_own_functions(value), None)
    return getattr(inspect.unwrap(function), "__code__", None) if function else None


def file_of(value: Any) -> str:
    return str(code.co_filename) if (code := _code_of(value)) else "<native>"


def source_tree(value: Any) -> ast.AST:
    """A class's or function's definition, or an empty tree."""
    if (code := _code_of(value)) is None:
        return ast.Module([], [])
    wanted = ast.ClassDef if isinstance(value, type) else syntax.FUNCTIONS
    enclosing = [
        node
        for node in ast.walk(reading.tree_or_empty(code.co_filename))
        if isinstance(node, wanted) and _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)
    ]
    return enclosing[-1] if enclosing else ast.Module([], [])


def _first_line(node: Any) -> int:
    return int(min(part.lineno for part in (node, *node.decorator_list)))


def _own_functions(kind: type) -> Iterator[Any]:
    return (
        member for member in vars(kind).values() if inspect.isfunction(member) and member.__module__ == kind.__module__
    )
