"""`open`, and the standard library's other ways to read a file or to write into a folder that a clone lacks."""

import builtins
import bz2
import csv
import gzip
import io
import lzma
import os
import re
import struct
from collections.abc import Iterator
from typing import Any

import torch

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking, audio, folders, images, text, values
from torchdoctor.worker.script.stand_ins.asking import MadeUpFile, Request
from torchdoctor.worker.script.stand_ins.unknown import Unknown

_IDX = re.compile(r"idx([13])-ubyte")  # the format of MNIST and its like


class _EncodedLine(bytes):
    line: str

    @classmethod
    def of(cls, line: str) -> "_EncodedLine":
        (encoded := cls(line.encode())).line = line
        return encoded

    def strip(self, *_: Any) -> "_EncodedLine":
        return self.of(self.line.strip())

    def decode(self, *_: Any, **__: Any) -> str:
        return self.line


class BinaryFile(io.BufferedIOBase, MadeUpFile):
    """It has content only if the script reads the bytes itself."""

    def __init__(self, request: Request) -> None:
        self.request, self.name = request, request.what
        self._bytes: io.BytesIO | None = None
        self._lines: Iterator[str] | None = None

    def _content(self) -> io.BytesIO:
        self._bytes = self._bytes or io.BytesIO(_bytes_for(self.request))
        return self._bytes

    def readable(self) -> bool:
        return True

    def read(self, size: Any = -1) -> bytes:
        return self._content().read(size)

    def readline(self, *_: Any) -> Any:
        self._lines = self._lines or text.lines(self.request)
        return _EncodedLine.of(next(self._lines, ""))

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._content().seek(offset, whence)


def _bytes_for(request: Request) -> bytes:
    if images.ENDING.search(request.what):
        return images.encoded(request)
    if audio.ENDING.search(request.what):
        return audio.encoded(request)
    if not (idx := _IDX.search(request.what)):
        return str(text.whole(request)).encode()
    shape = (values.rows(), 28, 28)[: int(idx[1])]
    made = values.random.integers(256 if len(shape) > 1 else 10, size=shape, dtype="u1")
    request.gave(values.described(made), MadeUp.SIZES)
    return struct.pack(f">{len(shape) + 1}I", 2048 + len(shape), *shape) + bytes(made.tobytes())


def install() -> None:
    for module in builtins, io:
        patches.around(module, "open")(_open)
    for module in gzip, bz2, lzma:
        asking.reader(module, "open")(lambda request, mode="rb", *_, **__: _file(request, "t" not in mode))
    patches.around(csv, "reader")(_csv_reader)
    patches.around(csv.DictReader, "__init__")(_start_dict_reader)
    patches.around(csv.DictReader, "__next__")(lambda real, self: next(self.made_up) if self.made_up else real(self))
    patches.replace(csv.DictReader, made_up=None)
    patches.around(os, "mkdir")(lambda real, path, *a, **k: _in_a_folder(path, lambda: real(path, *a, **k)))
    patches.around(torch, "save")(lambda real, obj, f, *a, **k: _in_a_folder(f, lambda: real(obj, f, *a, **k)))


def _file(request: Request, is_binary: bool) -> Any:
    return BinaryFile(request) if is_binary else text.TextFile(request)


def _open(real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if not set(mode).isdisjoint("wax"):
        return _in_a_folder(file, lambda: real(file, mode, *args, **kwargs))
    is_data = asking.is_asked_by_project() and asking.is_absent(file) and not asking.is_settings(file)
    if is_data and (request := asking.ask(file)):
        return _file(request, "b" in mode)
    return real(file, mode, *args, **kwargs)


def _in_a_folder(path: Any, write: Any) -> Any:
    """git keeps no empty folder, so a clone lacks the one that results go to."""
    try:
        return write()
    except FileNotFoundError:
        folder = os.path.dirname(os.path.normpath(path)) if asking.is_path(path) else ""
        if not folder or folders.is_being_made() or not (request := asking.ask(folder)):
            raise
    folders.make_empty(folder)
    request.gave("an empty folder", MadeUp.NOTHING)
    return write()


def _csv_reader(real: Any, file: Any, *args: Any, **options: Any) -> Any:
    return (
        (line.strip().split(",") for line in file) if isinstance(file, text.TextFile) else real(file, *args, **options)
    )


def _start_dict_reader(real: Any, self: Any, f: Any, *args: Any, **options: Any) -> None:
    real(self, f, *args, **options)
    self.made_up = iter(Unknown.of(f.request)) if isinstance(f, text.TextFile) else None
