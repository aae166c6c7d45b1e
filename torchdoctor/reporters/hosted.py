"""A place as a code host knows it: a path from the top of the repository, and lines of the file as it is stored."""

import hashlib
import json
import re
from dataclasses import replace

from torchdoctor.records.common import Span
from torchdoctor.records.report import TargetReport
from torchdoctor.source import notebooks, places, reading, repository


def place(at: Span) -> Span:
    at = _in_notebook(at) if notebooks.is_notebook(at.file) and reading.lines(at.file) else at
    return replace(at, file=repository.path_of(at.file), line=max(at.line, 1), end_line=max(at.end_line, at.line, 1))


def _in_notebook(at: Span) -> Span:
    """Jupyter stores each line of code on a line of JSON. Where it is stored otherwise, the first line will do."""
    cell, line = places.cell_and_line(at)
    with open(at.file, encoding="utf-8-sig", errors="replace") as file:
        rows = file.read().split("\n")
    sources = [number for number, row in enumerate(rows, 1) if re.match(r'\s*"source": ', row)]
    stored = sources[cell - 1] + line if cell and cell <= len(sources) else 0
    try:
        is_there = 0 < stored <= len(rows) and isinstance(json.loads(rows[stored - 1].strip().rstrip(",")), str)
    except ValueError:
        is_there = False
    return Span(at.file, stored if is_there else 1)


def gap_fingerprint(target: TargetReport) -> str:
    parts = f"{repository.path_of(target.file)}\n{target.name}\n{target.status}"
    return hashlib.sha256(parts.encode(errors="replace")).hexdigest()[:32]
