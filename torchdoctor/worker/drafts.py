"""While a fix is tried, the edited files exist only in memory, under their own paths."""

import importlib.machinery
import io
import os
from typing import Any

from torchdoctor.records.job import Options
from torchdoctor.source import stored
from torchdoctor.worker import patches
from torchdoctor.worker.subject.step import reseed


def install(options: Options) -> None:
    if options.drafts is None:
        return
    reseed(0)  # so that a script with no seed of its own can be compared with its mended self
    stored.substitute(options.drafts)

    @patches.around(importlib.machinery.SourceFileLoader, "get_code")
    def get_code(real: Any, loader: Any, name: str) -> Any:
        """Python's own would take the old file's bytecode from `__pycache__`."""
        draft = stored.drafts.get(os.path.realpath(loader.path))
        return loader.source_to_code(draft, loader.path) if draft else real(loader, name)

    @patches.around(io, "open_code")
    def open_code(real: Any, path: str) -> Any:
        """How a process that is spawned reads the script."""
        return io.BytesIO(draft) if (draft := stored.drafts.get(os.path.realpath(path))) else real(path)
