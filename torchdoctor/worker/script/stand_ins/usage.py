"""What the line that asks is about to do with the answer."""

import ast
import bisect
import dis
import functools
import sys
from types import CodeType, FrameType

from torchdoctor.records.common import Span
from torchdoctor.source import mentions, syntax
from torchdoctor.source.paths import is_ours

_CATCHES = {"Exception", "BaseException", "OSError", "IOError", "FileNotFoundError"}
_CATCHES |= {"ImportError", "ModuleNotFoundError"}
_EXITS = ("exit", "quit", "_exit", "error")


def caller() -> FrameType:
    """The innermost frame that is not ours."""
    frame = sys._getframe(1)
    while is_ours(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return frame


@functools.cache
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], list[int]]:
    found = list(dis.get_instructions(code))
    return found, [instruction.offset for instruction in found]


def _running() -> tuple[FrameType, list[dis.Instruction], int]:
    found, offsets = _instructions((frame := caller()).f_code)
    return frame, found, bisect.bisect_right(offsets, frame.f_lasti) - 1


def unpacked() -> list[str] | None:
    """The names that an iterable is being unpacked into. One that cannot be told is empty."""
    frame, found, index = _running()
    if found[index].opname != "UNPACK_SEQUENCE":
        return _unpacked_after_mapping(frame.f_code.co_filename, frame.f_lineno)
    count = found[index].argval
    stores = (each.argval for each in found[index + 1 : index + 1 + 2 * count] if each.opname.startswith("STORE_"))
    names = [name for stored in stores for name in (stored if isinstance(stored, tuple) else [stored])]
    return [str(name or "") for name in (*names, *[""] * count)][:count]


@functools.cache
def _unpacked_after_mapping(file: str, line: int) -> list[str] | None:
    match statement_at(file, line):
        case ast.Assign(
            targets=[ast.Tuple(elts=names)],
            value=ast.ListComp() | ast.GeneratorExp() | ast.Call(func=ast.Name(id="map" | "list" | "tuple")),
        ):
            return list(map(syntax.last_name, names))
    return None


def subscript_is_constant() -> bool:
    """`row[1]` picks a field, and `rows[index]` one of many alike."""
    _, found, index = _running()
    return found[index - 1].opname in ("LOAD_CONST", "LOAD_SMALL_INT")


def receiver() -> str:
    """The name that the running statement assigns, or appends to."""
    return _receiver((frame := caller()).f_code.co_filename, frame.f_lineno)


@functools.cache
def _receiver(file: str, line: int) -> str:
    match statement_at(file, line):
        case ast.Assign(targets=[ast.Subscript(slice=ast.Constant(value=str(key)))]):
            return key
        case ast.Assign(targets=[target]) | ast.Expr(value=ast.Call(func=ast.Attribute(value=target, attr="append"))):
            return syntax.last_name(target)
    return ""


@functools.cache
def _statements(file: str, line: int) -> list[ast.stmt]:
    return mentions.statements_around(Span(file, line))


def statement_at(file: str, line: int) -> ast.stmt | None:
    return next(reversed(_statements(file, line)), None)


def function_at(file: str, line: int) -> ast.AST:
    """At the top of a file, the outermost statement."""
    around = _statements(file, line)
    return [*(around[:1] or [ast.Pass()]), *(node for node in around if isinstance(node, syntax.FUNCTIONS))][-1]


@functools.cache
def has_fallback(file: str, line: int) -> bool:
    """Whether the script catches a failure of this line, and carries on."""
    blocks = (node for node in _statements(file, line) if isinstance(node, ast.Try))
    handlers = (each for block in blocks for each in block.handlers if line < block.handlers[0].lineno)
    return any(_catches(handler) and not gives_up(handler.body) for handler in handlers)


def _catches(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or any(syntax.last_name(node) in _CATCHES for node in ast.walk(handler.type))


def gives_up(block: list[ast.stmt]) -> bool:
    match block[-1:]:
        case [ast.Raise() | ast.Assert()]:
            return True
        case [ast.Expr(value=ast.Call(func=function))]:
            return syntax.last_name(function) in _EXITS
    return False
