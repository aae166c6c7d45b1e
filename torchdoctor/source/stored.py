"""The bytes of the user's files: as they were first read, or as a fix that is being tried would leave them."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path

drafts: dict[str, bytes] = {}  # by real path


@functools.cache
def _first_read(real_path: str) -> bytes:
    return Path(real_path).read_bytes()


def original(file: str) -> bytes:
    return _first_read(os.path.realpath(file))


def content(file: str) -> bytes:
    return drafts.get(os.path.realpath(file)) or original(file)


def substitute(files: Iterable[tuple[str, bytes]]) -> None:
    drafts.clear()
    drafts.update(files)


def forget() -> None:
    _first_read.cache_clear()
