"""A place in the code, described without line numbers, so that it stays the same when lines are added above."""

import ast
import functools
import re

from torchdoctor.records.common import Span
from torchdoctor.source import reading

MAX_CODE = 200
_STRING_OR_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|#.*""")


def scope_of(place: Span) -> tuple[str, ...]:
    """The classes and functions around it, outermost first."""
    return tuple(name for first, last, name, _ in _definitions(place.file) if first <= place.line <= last)


def is_in_a_class(place: Span) -> bool:
    return any(is_class and first <= place.line <= last for first, last, _, is_class in _definitions(place.file))


def code_of(place: Span) -> str:
    """Its line, less any comment."""
    row = "".join(reading.lines(place.file)[place.line - 1 : place.line])
    return " ".join(_STRING_OR_COMMENT.sub(lambda match: match[1] or "", row[: 10 * MAX_CODE]).split())[:MAX_CODE]


def unformatted(code: str) -> str:
    """What is left of a line whichever formatter has been over it."""
    return "".join(code.split()).replace("'", '"').rstrip(",")


@functools.cache
def _definitions(file: str) -> list[tuple[int, int, str, bool]]:
    kinds = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
    nodes = (node for node in ast.walk(reading.tree_or_empty(file)) if isinstance(node, kinds))
    return sorted(
        (node.lineno, node.end_lineno or node.lineno, node.name, type(node) is ast.ClassDef) for node in nodes
    )
