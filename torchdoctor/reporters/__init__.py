"""A result, written out. `formats/` holds one file for each format; the files beside it are what they share."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TextIO

from torchdoctor.records.common import unknown_name
from torchdoctor.reporters import formats

FORMATS = tuple(module.name for module in pkgutil.iter_modules(formats.__path__))
Write = Callable[[Any, TextIO], None]


def named(format: str, function: str = "write") -> Write:
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS, f"choose among {', '.join(FORMATS)}")
    write: Write = getattr(importlib.import_module(f"{formats.__name__}.{format}"), function)
    return write
