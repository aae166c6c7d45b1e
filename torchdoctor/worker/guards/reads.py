"""Tell the supervisor of each path that a job depends on, so that its result is not reused if one changes."""

import importlib.machinery
import io
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from torchdoctor.records import wire
from torchdoctor.worker import patches

# These open a file from native code, where the overlay does not see it.
_NATIVE_READERS = {"cv2": "imread", "sqlite3": "connect", "lmdb": "open", "numpy": "fromfile"}
_sinks: list[Callable[[wire.Consulted], None]] = []
_noted: set[str] = set()


def note(path: Any, listed: bool = False) -> None:
    """Whether or not anything is there."""
    if _sinks and isinstance(path, str | bytes | os.PathLike):
        full = os.path.abspath(os.fsdecode(path))
        _send(os.path.join(full, "") if listed else full)


def _send(entry: str) -> None:
    if entry not in _noted:
        _noted.add(entry)
        _sinks[0](wire.Consulted((entry,)))


def install(send: Callable[[wire.Consulted], None]) -> None:
    _sinks.append(send)
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    folders = (os.path.join(os.path.abspath(folder), "") for folder in sys.path)  # they name each package's version
    send(wire.Consulted((*(file for file in loaded if isinstance(file, str) and os.path.isabs(file)), *folders)))

    @patches.around(importlib.machinery.FileFinder, "find_spec")
    def find_spec(real: Any, finder: Any, *args: Any) -> Any:
        note(finder.path, listed=True)
        if (spec := real(finder, *args)) and spec.origin:
            note(spec.origin)
        elif spec:  # an `__init__.py` would make it another kind of package
            note(os.path.join(finder.path, spec.name.rpartition(".")[2]), listed=True)
        return spec

    @patches.around(importlib.machinery.SourceFileLoader, "get_code")
    def get_code(real: Any, loader: Any, name: str) -> Any:
        note(loader.path)
        return real(loader, name)

    patches.around(io, "open_code")(_reading)
    for owner, name in (subprocess.Popen, "__init__"), (os, "system"):
        patches.around(owner, name)(_starting_a_program)
    for library in _NATIVE_READERS:
        patches.when_imported(library, _watch_reader)
    patches.when_imported("h5py", lambda h5py: patches.around(h5py.File, "__init__")(_reading))


def _watch_reader(library: Any) -> None:
    patches.around(library, _NATIVE_READERS[library.__name__])(_reading)


def _reading(real: Any, *args: Any, **kwargs: Any) -> Any:
    note(next((each for each in (*args, *kwargs.values()) if isinstance(each, str | os.PathLike)), None))
    return real(*args, **kwargs)


def _starting_a_program(real: Any, *args: Any, **kwargs: Any) -> Any:
    _send(wire.UNKNOWABLE)
    return real(*args, **kwargs)
