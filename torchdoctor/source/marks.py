"""What a path holds, in a form that changes whenever it does."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable

from torchdoctor.records.units import MIB
from torchdoctor.source.paths import is_library

MOST_HASHED = 4 * MIB
Marks = dict[str, object]


def of(paths: Iterable[str]) -> Marks:
    return {path: _mark(path) for path in paths}


def still_hold(marks: Marks) -> bool:
    return all(_mark(path) == mark for path, mark in marks.items())


def _mark(path: str) -> object:
    """The user's files go by their content, which a quick second save cannot hide as it can a time."""
    try:
        status = os.stat(path)
        if path.endswith(os.sep):
            return _digest("\0".join(sorted(set(os.listdir(path)) - {"__pycache__"})).encode(errors="replace"))
        if not stat.S_ISREG(status.st_mode):
            return stat.S_IFMT(status.st_mode)
        if is_library(path) or status.st_size > MOST_HASHED:
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        with open(path, "rb") as file:
            return _digest(file.read())
    except (OSError, ValueError):
        return None


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()


def changed_since(paths: Iterable[str], moment: float) -> bool:
    """Whether a file was saved after this time, or a listed folder gained or lost one."""
    for path in paths:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            continue
        is_watched = stat.S_ISREG(status.st_mode) or (path.endswith(os.sep) and not is_library(path))
        if is_watched and moment < max(status.st_ctime, status.st_mtime) < time.time() + 1:  # not a wrong clock's
            return True
    return False
