"""One file for each format, with a `write(report, stream)`."""

import importlib
from collections.abc import Callable
from typing import TextIO

from torchdoctor.records.common import unknown_name
from torchdoctor.records.report import Report

FORMATS = ("text", "json")
Write = Callable[[Report, TextIO], None]


def named(format: str) -> Write:
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS, f"choose among {', '.join(FORMATS)}")
    write: Write = importlib.import_module(f"{__name__}.{format}").write
    return write
