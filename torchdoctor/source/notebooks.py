"""A Jupyter notebook as one Python text, and the way back from a line of that text to its cell."""

import ast
import json
import re
import textwrap
import warnings
from dataclasses import dataclass

MAX_MAGICS = 500  # in one cell
_RUNS_ITS_BODY = re.compile(r"%%(time|timeit|capture|prun)\b")
_RUNS_ITS_LINE = re.compile(r"(\s*)%(?:time|prun)\s+(.*)")
# Without `automagic` these would need a `%`; people leave it out.
_MAGIC = re.compile(r"(\s*)(?:([\w, ]+=\s*)?[%!].*|\?.*|[\w.*]+\?+\s*|(?:pip|conda|cd|ls|mkdir|cat|rm|cp|mv)\s.*)")


class NotANotebook(ValueError):
    pass


@dataclass(frozen=True)
class Notebook:
    text: str
    places: tuple[tuple[int, int], ...]  # for each line: its cell, counting every kind from 1, and its line there
    rejected: tuple[tuple[int, str], ...] = ()  # each cell that is not Python, with its text. It became comments


def is_notebook(file: str) -> bool:
    return file.lower().endswith(".ipynb")


def predefined(file: str) -> dict[str, object]:
    """The names that IPython gives every notebook. Its shell is a stand-in, on which any magic does nothing."""
    if not is_notebook(file):
        return {}
    from unittest.mock import MagicMock

    return {"display": lambda *values, **_: print(*values, sep="\n"), "get_ipython": MagicMock}


def flatten(document: bytes) -> Notebook:
    try:
        cells = list(json.loads(document)["cells"])
        kinds = [cell["cell_type"] for cell in cells]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise NotANotebook from None
    lines: list[str] = []
    places: list[tuple[int, int]] = []
    rejected: list[tuple[int, str]] = []
    for number, cell in ((n, cell) for n, cell in enumerate(cells, 1) if kinds[n - 1] == "code"):
        pieces = cell.get("source") or ""
        source = re.sub(r"\r\n?", "\n", "".join(map(str, pieces)) if isinstance(pieces, list) else str(pieces))
        rows = _as_python(textwrap.dedent(source).split("\n"))  # IPython runs a cell that is indented as a whole
        if _first_rejected(rows) is not None:
            rejected.append((number, source))
            rows = [f"# {row}".replace("\0", "") for row in rows]
        lines += rows
        places += [(number, row) for row in range(1, len(rows) + 1)]
    return Notebook("\n".join(lines) + "\n", tuple(places), tuple(rejected))


def _as_python(rows: list[str]) -> list[str]:
    """Line for line. Only a line that Python rejects is a magic: `% 2` may continue an expression."""
    first = next((number for number, row in enumerate(rows) if row.strip() and not row.startswith("#")), 0)
    if rows[first].startswith("%%"):
        if not _RUNS_ITS_BODY.match(rows[first]):
            return [f"# {row}" for row in rows]
        rows[first] = f"# {rows[first]}"
    for _ in range(MAX_MAGICS):
        if (number := _first_rejected(rows)) is None or not (magic := _MAGIC.fullmatch(rows[number])):
            break
        row = rows[number]
        if timed := _RUNS_ITS_LINE.fullmatch(row):
            rows[number] = timed[1] + timed[2]
        else:
            rows[number] = f"{magic[1]}{magic[2] + '[]' if magic[2] else 'pass'}  # {row.strip()}"
        while row.endswith("\\") and (number := number + 1) < len(rows):
            row, rows[number] = rows[number], f"# {rows[number]}"
    return rows


def _first_rejected(rows: list[str]) -> int | None:
    # Python reports a stray quote further down before an earlier `!`, and an unclosed bracket at its start.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse("\n".join(rows))
    except SyntaxError as error:
        last = min(error.lineno or 1, len(rows)) - 1
        shell = (number for number in range(last) if re.match(r"\s*![^=]", rows[number]))
        return last if _MAGIC.fullmatch(rows[last]) else next(shell, last)
    except (ValueError, RecursionError, MemoryError):
        return 0
    return None
