"""Tables for pandas. They start with the columns that the reader names, and gain each one that the script misses."""

import ast
import importlib
import re
from collections.abc import Iterator
from typing import Any

from torchdoctor.records.stand_ins import Choices, MadeUp
from torchdoctor.source import reading
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking, choices, values
from torchdoctor.worker.script.stand_ins.asking import Request
from torchdoctor.worker.script.stand_ins.text import Line
from torchdoctor.worker.tracing import sites

MOST_SHOWN = 8
COLUMNS = "names of columns"
_READERS = (
    "read_csv",
    "read_table",
    "read_parquet",
    "read_excel",
    "read_json",
    "read_feather",
    "read_hdf",
    "read_pickle",
)
_UNNAMED = (
    ("number",),
    ("id",),
    ("path", "label"),
    ("label", "text"),
    ("text", "label"),
    ("label",),
)  # the last repeats


def install() -> None:
    patches.when_imported("pandas", lambda pandas: asking.reader(pandas, *_READERS)(table))


def table(request: Request, *_: Any, **options: Any) -> Any:
    used = (
        options.get("usecols") if isinstance(options.get("usecols"), list | tuple | range) else options.get("columns")
    )
    named = _columns(options, used)
    if options.get("names") is not None or used:
        count = max(len(used or ()) - len(named), 0)
    else:
        count = choices.size(f"columns of {request.place}", 7, 2, 131, 0)
    is_numbered = options.get("header", 0) is None and not named
    rest = {(place if is_numbered else f"c{place}"): kind for place, kind in enumerate(_unnamed(request, count))}
    kinds = {name: _kind(request, name) for name in named}
    first, last = (
        {n: kind for n, kind in kinds.items() if (kind in ("date", "path")) is early} for early in (True, False)
    )
    pandas = importlib.import_module("pandas")
    frame = pandas.DataFrame({name: _column(request, name, kind) for name, kind in (first | rest | last).items()})
    frame = frame[named] if options.get("names") is not None else frame
    dates = options.get("parse_dates")
    for name in (name for name in kinds if kinds[name] == "date" and dates and (dates is True or name in dates)):
        frame[name] = pandas.to_datetime(frame[name])
    shown = [*map(str, named[:MOST_SHOWN]), *[f"{count} unnamed"] * bool(count)]
    request.gave(f"{len(frame):,} rows, with the columns {', '.join(shown)}", MadeUp.SIZES)
    index = options.get("index_col")
    return frame.set_index(index) if isinstance(index, str) else frame


def _columns(options: dict[str, Any], used: Any) -> list[Any]:
    if options.get("names") is not None:
        return list(options["names"])
    given = (used, options.get("parse_dates"), options.get("dtype"), [options.get("index_col")])
    named = [name for each in given if isinstance(each, list | tuple | dict) for name in each if isinstance(name, str)]
    is_open = not used and options.get("header", 0) is not None
    return list(dict.fromkeys([*named, *(choices.learned(COLUMNS, ()) if is_open else ())]))


def _unnamed(request: Request, count: int) -> list[str]:
    kinds = choices.choose(f"cells of {request.place}", *_UNNAMED) if count else ()
    return [kinds[min(place, len(kinds) - 1)] for place in range(count)]


def _kind(request: Request, name: Any) -> Any:
    first = {"image": "path", "count": "id", None: "number"}.get(kind := values.kind_of(str(name)), kind)
    return choices.choose(f"kind of column {name}", _compared_with(request, str(name)) or first, *values.KINDS)


def _compared_with(request: Request, name: str) -> tuple[str, ...]:
    """`frame[frame.split == "train"]` must leave some rows."""
    tests = (
        node for node in ast.walk(reading.tree_or_empty(request.site.code.co_filename)) if isinstance(node, ast.Compare)
    )
    others = (
        test.comparators[0] for test in tests if re.search(rf"[.']{re.escape(name)}('\])?$", ast.unparse(test.left))
    )
    return tuple(dict.fromkeys(n.value for n in others if isinstance(n, ast.Constant) and isinstance(n.value, str)))


def _column(request: Request, name: Any, kind: Any) -> Any:
    count, origin = values.rows(), f"column {name}"
    if known := choices.learned(f"words of {origin}") or (isinstance(kind, tuple) and kind):
        return [known[row % len(known)] for row in range(count)]
    if kind in ("number", "id", "label"):
        return {"number": values.random.random, "id": values.ids, "label": values.labels}[kind](count)
    cells = (values.cell(kind, row) for row in range(count))
    made = [Line.of(cell, request, origin) if kind == "text" else cell for cell in cells]
    return importlib.import_module("pandas").Series(made, dtype=object)


def repairs(error: BaseException) -> Iterator[Choices]:
    frames = sites.frames_of(error)
    if isinstance(error, AttributeError):
        names = re.findall(r"'(?:DataFrame|Series|Pandas)' object has no attribute '(\w+)'", str(error))
    elif isinstance(error, KeyError | ValueError) and frames and frames[0].f_globals["__name__"].startswith("pandas"):
        key = str(error.args[0])
        names = re.findall(r"'([^']+)'", key.partition("dtype=")[0]) or [key] * isinstance(error.args[0], str)
    elif isinstance(error, ValueError):
        names = re.findall(r"^'(.+)' is not in list", str(error))  # of `list(frame.columns)`
    else:
        return
    known = choices.learned(COLUMNS, ())
    if new := [name for name in names if name not in known]:
        yield ((COLUMNS, (*known, *new)),)
