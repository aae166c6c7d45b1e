"""A result, written out. `formats/` holds one file for each format; the files beside it are what they share."""

import contextlib
import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any, TextIO

from torchdoctor.records.common import UsageError, unknown_name
from torchdoctor.reporters import formats

FORMATS = tuple(module.name for module in pkgutil.iter_modules(formats.__path__))
Write = Callable[[Any, TextIO], None]


def named(format: str, function: str = "write") -> Write:
    write: Write | None = getattr(_module(format), function, None)
    if write is None:
        raise UsageError(f"this command has no `{format}` format")
    return write


def shield(format: str, stream: TextIO) -> contextlib.AbstractContextManager[object]:
    """For the time that the user's code runs, where the format's reader would obey what it prints."""
    return getattr(_module(format), "shield", contextlib.nullcontext)(stream)


def _module(format: str) -> ModuleType:
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS, f"choose among {', '.join(FORMATS)}")
    return importlib.import_module(f"{formats.__name__}.{format}")
