"""From edits of a file's Python text to its bytes. Its encoding, its line endings and a notebook's JSON are kept."""

import importlib.util
import io
import json
import re
import tokenize
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchdoctor.records.common import Span
from torchdoctor.records.fixes import Edit
from torchdoctor.source import notebooks, stored

_ROW = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_decode = json.JSONDecoder().raw_decode


class Unwritable(Exception):
    """The file cannot hold these edits."""


def with_edits(file: str, edits: Sequence[Edit], expected: str) -> bytes:
    """The edits are of the original, and do not overlap. `expected` is what Python must read in the result."""
    original = stored.original(file)
    if notebooks.is_notebook(file):
        encoding: str = json.detect_encoding(original)
        content = _in_notebook(original.decode(encoding), edits).encode(encoding)
        text = notebooks.flatten(content).text
    else:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(original).readline)
        content = _applied(original.decode(encoding), edits).encode(encoding)
        text = importlib.util.decode_source(content)
    if text != expected or original.decode(encoding).encode(encoding) != original:
        raise Unwritable
    return content


def in_cells(document: bytes, edits: Sequence[Edit]) -> Iterator[tuple[int, Edit]]:
    """Each edit with its cell, and with that cell's own lines and columns."""
    notebook, cells = notebooks.flatten(document), json.loads(document)["cells"]
    flat = notebook.text.split("\n")

    def place(line: int, column: int) -> tuple[int, int, int]:
        cell, row = notebook.places[min(line, len(notebook.places)) - 1]
        raw = re.split(r"\r\n?|\n", "".join(cells[cell - 1]["source"]))[row - 1]
        return cell, row, max(column + len(raw) - len(flat[line - 1]), 1)  # after a `%time`, or an indent

    for edit in edits:
        (cell, *start), (_, *end) = place(edit.at.line, edit.at.column), place(edit.at.end_line, edit.at.end_column)
        if "\n" in edit.text and start[1] != edit.at.column:
            raise Unwritable
        yield cell, replace(edit, at=Span(edit.at.file, *start, *end))


def _applied(text: str, edits: Sequence[Edit]) -> str:
    rows, starts = _ROW.findall(text), [0, *(row.end() for row in _ROW.finditer(text))]
    for edit in sorted(edits, key=lambda edit: edit.at, reverse=True):
        at = edit.at
        if max(at.line, at.end_line) > len(starts):
            raise Unwritable
        endings = (found[0] for row in reversed(rows[: at.line]) if (found := re.search(r"[\r\n]+$", row)))
        start, end = starts[at.line - 1] + at.column - 1, starts[at.end_line - 1] + at.end_column - 1
        text = text[:start] + edit.text.replace("\n", next(endings, "\n")) + text[end:]
    return text


def _in_notebook(document: str, edits: Sequence[Edit]) -> str:
    by_cell = defaultdict(list)
    for cell, edit in in_cells(document.encode(), edits):
        by_cell[cell].append(edit)
    cells = list(_values(document, _member(document, document.index("{"), "cells")[0]))
    for cell in sorted(by_cell, reverse=True):
        start, end = _member(document, cells[cell - 1][0], "source")
        source = _applied("".join(json.loads(document[start:end])), by_cell[cell])
        document = document[:start] + _spelt_like(document[start:end], source, document.isascii()) + document[end:]
    return document


def _spelt_like(old: str, source: str, is_ascii: bool) -> str:
    """A cell's source as JSON. Lines that have not changed keep their escapes."""
    if old.startswith('"'):
        return json.dumps(source, ensure_ascii=is_ascii)
    items = list(_values(old, 0))
    known = {json.loads(old[start:end]): old[start:end] for start, end in items}
    opening, closing = old[: items[0][0]], old[items[-1][1] :]
    separator = old[items[0][1] : items[1][0]] if items[1:] else f",{opening[1:]}"
    rows = (known.get(row) or json.dumps(row, ensure_ascii=is_ascii) for row in _ROW.findall(source))
    return opening + separator.join(rows) + closing


def _values(document: str, opening: int) -> Iterator[tuple[int, int]]:
    """Where each item of an array starts and ends; or each key and value of an object."""
    end = opening + 1
    while (gap := _BETWEEN_VALUES.match(document, end)) and document[gap.end()] not in "]}":
        yield gap.end(), (end := _decode(document, gap.end())[1])


def _member(document: str, opening: int, key: str) -> tuple[int, int]:
    values = _values(document, opening)
    return next(value for name, value in zip(values, values, strict=True) if json.loads(document[slice(*name)]) == key)
