"""A file's text and syntax tree, as Python itself would read them."""

import ast
import functools
import importlib.util
import os
import warnings

from torchdoctor.records.common import Span, UsageError
from torchdoctor.records.report import Excerpt
from torchdoctor.records.units import MIB, format_size
from torchdoctor.source import notebooks, stored
from torchdoctor.source.paths import shown

MAX_FILE_BYTES = 4 * MIB
MAX_NOTEBOOK_BYTES = 256 * MIB  # with its outputs
MAX_EXCERPT_LINES = 4
# Slow to import, and safe to fork after.
_HEAVY = {"diffusers", "lightning", "pandas", "pytorch_lightning", "scipy", "sklearn", "timm", "torchvision"}
_HEAVY |= {"albumentations", "skimage", "torch_geometric", "torchaudio", "torchmetrics", "transformers"}


class Unreadable(Exception):
    """The file is not Python that can be run. The text says why, and where."""


@functools.cache
def read(file: str) -> str:
    try:
        text = _notebook(file).text if notebooks.is_notebook(file) else None
        if (os.path.getsize(file) if text is None else len(text)) > MAX_FILE_BYTES:
            raise Unreadable(f"{shown(file)} is over the limit of {format_size(MAX_FILE_BYTES)} of source code")
        return importlib.util.decode_source(stored.content(file)) if text is None else text
    except notebooks.NotANotebook:
        raise Unreadable(f"{shown(file)} is not a Jupyter notebook of version 4") from None
    except OSError as error:
        raise Unreadable(f"cannot read {shown(file)}: {error.strerror}") from None
    except (SyntaxError, UnicodeError):
        raise Unreadable(f"{shown(file)} is not UTF-8 text, and no coding line names its encoding") from None


@functools.cache
def _notebook(file: str) -> notebooks.Notebook:
    if os.path.getsize(file) > MAX_NOTEBOOK_BYTES:
        raise Unreadable(f"{shown(file)} is over the limit of {format_size(MAX_NOTEBOOK_BYTES)} for a notebook")
    return notebooks.flatten(stored.content(file))


def rejected_cells(file: str) -> tuple[tuple[int, str], ...]:
    return _notebook(file).rejected if notebooks.is_notebook(file) and lines(file) else ()


def cell_and_line(file: str, line: int) -> tuple[int | None, int]:
    places = _notebook(file).places if notebooks.is_notebook(file) and lines(file) else ()
    return places[min(line, len(places)) - 1] if places else (None, line)


def file_and_line(file: str, line: int) -> str:
    cell, number = cell_and_line(file, line)
    return f"{shown(file)}:cell {cell}:{number}" if cell else f"{shown(file)}:{number}"


@functools.cache
def parse(file: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(read(file), file)
    except SyntaxError as error:
        place = file_and_line(file, error.lineno) if error.lineno else shown(file)
        raise Unreadable(f"syntax error at {place}: {error.msg}") from None
    except ValueError as error:
        raise Unreadable(f"{shown(file)} is not Python source: {error}") from None
    except (RecursionError, MemoryError):
        raise Unreadable(f"{shown(file)} is nested too deeply for Python to parse") from None


@functools.cache
def lines(file: str) -> tuple[str, ...]:
    """Empty for a file that cannot be read. Only a newline ends a line: `splitlines` also breaks at a form feed."""
    try:
        return tuple(read(file).split("\n"))
    except Unreadable:
        return ()


def tree_or_empty(file: str) -> ast.Module:
    try:
        return parse(file)
    except Unreadable:
        return ast.Module([], [])


def span(file: str, line: int, offset: int | None, end_line: int | None, end_offset: int | None) -> Span:
    """From Python's own positions, whose columns count UTF-8 bytes from 0."""
    text = lines(file)
    if offset is None or end_offset is None or not end_line or end_line > len(text):
        return Span(file, line)

    def column(row: int, size: int) -> int:
        return len(text[row - 1].encode()[:size].decode(errors="ignore")) + 1

    return Span(file, line, column(line, offset), end_line, column(end_line, end_offset))


def span_of(file: str, node: ast.stmt | ast.expr) -> Span:
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return Span(file, node.lineno)
    return span(file, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)


def completed(place: Span) -> Span:
    """A span with unknown columns covers its whole line."""
    text = lines(place.file)
    if place.column:
        return place
    row = text[place.line - 1] if 0 < place.line <= len(text) else ""
    first = len(row) - len(row.lstrip()) + 1
    return Span(place.file, place.line, first, place.line, max(len(row.rstrip()), first) + 1)


def excerpt(place: Span) -> Excerpt | None:
    last = min(max(place.end_line, place.line), place.line + MAX_EXCERPT_LINES - 1)
    rows = lines(place.file)[place.line - 1 : last]
    return Excerpt(place.line, rows) if rows else None


def heavy_imports(tree: ast.Module) -> tuple[str, ...]:
    """The imports of big libraries that the file's classes and models may need, as statements."""
    return tuple(
        ast.unparse(node)
        for node in tree.body
        if (isinstance(node, ast.Import) and all(alias.name.split(".")[0] in _HEAVY for alias in node.names))
        or (isinstance(node, ast.ImportFrom) and not node.level and (node.module or "").split(".")[0] in _HEAVY)
    )


def parse_arguments(text: str) -> ast.Call:
    """The text of an `--init` flag, as a call of `arguments`."""
    try:
        call = ast.parse(f"arguments({text}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        call = None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise UsageError(f'cannot read `--init {text[:80]}`: write it like --init "d_model=64, heads=4"')
    return call
