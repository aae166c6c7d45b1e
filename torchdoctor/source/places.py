"""How a line is named to the user. Spans count the lines of a notebook's code as one text; people count by cell."""

from torchdoctor.records.common import Span
from torchdoctor.source import reading


def cell_and_line(at: Span) -> tuple[int | None, int]:
    return reading.cell_and_line(at.file, at.line)


def line(at: Span) -> str:
    """`line 12`, or `cell 3, line 2`."""
    cell, number = cell_and_line(at)
    return f"cell {cell}, line {number}" if cell else f"line {number}"


def file_and_line(at: Span) -> str:
    """`model.py:12`, or `study.ipynb:cell 3:2`."""
    return reading.file_and_line(at.file, at.line)
