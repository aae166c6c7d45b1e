"""Copy on write for Python's file calls: the user's code sees its own changes, and the disk never does."""

import builtins
import errno
import functools
import importlib.util
import io
import os
import pathlib
import shutil
import stat
import sys
import tarfile
from collections.abc import Callable
from typing import Any

import torch

from torchdoctor.worker import patches
from torchdoctor.worker.guards import reads

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_open, _stat, _lstat, _mkdir, _listdir, _scandir = io.open, os.stat, os.lstat, os.mkdir, os.listdir, os.scandir
_chdir, _getcwd = os.chdir, os.getcwd
_rename, _unlink, _rmdir, _rmtree = os.replace, os.unlink, os.rmdir, shutil.rmtree


def _mode(path: str) -> int:
    """0 if nothing is there."""
    try:
        return _stat(path).st_mode
    except (OSError, ValueError):
        return 0


def _error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


class Overlay:
    def __init__(self, scratch: str, announce: Callable[[str], None]) -> None:
        self._announce = announce  # each file that is written or removed
        self._exempt = (scratch + os.sep, "/dev/", "/proc/", "\\\\.\\")  # the last holds NUL and the pipes of Windows
        self._root = os.path.join(scratch, "files")
        self._deleted: set[str] = set()
        self._is_in_shadow = False  # the working folder is one that the script made

    def for_reading(self, path: Any) -> Any:
        if (full := self._covered(path)) is None:
            return path
        reads.note(full)
        shadow = self._shadow(full)
        mode = _mode(shadow)
        if self._is_deleted(full) or (mode and not (stat.S_ISDIR(mode) and _mode(full))):
            return shadow
        return full if self._is_in_shadow else path

    def for_writing(self, path: Any, keep_content: bool = True) -> Any:
        if (full := self._covered(path)) is None:
            return path
        if not stat.S_ISDIR(_mode(self.for_reading(os.path.dirname(full)))):
            raise _error(errno.ENOENT, path)
        shadow = self._shadow(full)
        self._make_folder(os.path.dirname(shadow))
        if not _mode(shadow) and not self._is_deleted(full):
            if stat.S_ISDIR(_mode(full)):
                _mkdir(shadow)
            elif keep_content and _mode(full):
                reads.note(full)
                with _open(full, "rb") as original, _open(shadow, "wb") as copy:
                    shutil.copyfileobj(original, copy)
        return shadow

    def for_changing(self, path: Any, keep_content: bool = True) -> Any:
        """For a file that the user would have seen change."""
        shadow = self.for_writing(path, keep_content)
        if full := self._covered(path):
            self._announce(full)
        return shadow

    def install(self) -> None:
        for module, name in (builtins, "open"), (io, "open"), (tarfile, "bltn_open"):
            patches.replace(module, **{name: self._open})
        real_open = os.open
        replacements: dict[str, Any] = {
            "open": lambda path, flags, *a, **k: real_open(self._for_flags(path, flags, k), flags, *a, **k),
            "chdir": self._chdir,
            "getcwd": lambda: _getcwd().removeprefix(self._root) if self._is_in_shadow else _getcwd(),
            "listdir": self._listdir,
            "scandir": self._scandir,
            "rename": self._rename,
            "replace": self._rename,
            **dict.fromkeys(("remove", "unlink"), functools.partial(self._remove, _unlink)),
            "rmdir": functools.partial(self._remove, _rmdir),
            **{
                name: _redirect(getattr(os, name), self.for_reading)
                for name in ("stat", "lstat", "access", "readlink", "statvfs")
                if hasattr(os, name)
            },
            **{
                name: _redirect(getattr(os, name), self.for_writing) for name in ("mkdir", "chmod", "truncate", "utime")
            },
            **{name: self._linker(getattr(os, name)) for name in ("symlink", "link")},
        }
        accessor = getattr(pathlib, "_NormalAccessor", None)  # Python 3.10 keeps its own references
        for name, replacement in replacements.items():
            for capable in os.supports_follow_symlinks, os.supports_dir_fd, os.supports_fd:
                if getattr(os, name) in capable:
                    capable.add(replacement)
            patches.replace(os, **{name: replacement})
            if accessor and hasattr(accessor, name):
                patches.replace(accessor, **{name: staticmethod(self._open if name == "open" else replacement)})
        patches.replace(shutil, rmtree=self._rmtree)
        self._divert_native_files()

    def _divert_native_files(self) -> None:
        """Checkpoints and Arrow's tables are opened from C++ and Rust."""
        patches.when_imported(
            "pyarrow",
            lambda arrow: patches.replace(arrow, memory_map=_diverted(arrow.memory_map, 0, "path", self.for_reading)),
        )
        overwriting = functools.partial(self.for_changing, keep_content=False)
        save, load = _diverted(torch.save, 1, "f", overwriting), _diverted(torch.load, 0, "f", self.for_reading)
        for owner in torch, torch.serialization:
            patches.replace(owner, save=save, load=load)
        if importlib.util.find_spec("safetensors"):
            library = importlib.import_module("safetensors")
            for owner in library, *filter(None, [sys.modules.get("safetensors.torch")]):
                patches.replace(owner, serialize_file=_diverted(owner.serialize_file, 1, "filename", overwriting))
                patches.replace(owner, safe_open=_diverted(owner.safe_open, 0, "filename", self.for_reading))

    def _chdir(self, path: Any) -> None:
        _chdir(self.for_reading(path))
        self._is_in_shadow = _getcwd().startswith(self._root + os.sep)

    def _covered(self, path: Any) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        full = os.path.abspath(os.fsdecode(path))
        return None if (full + os.sep).startswith(self._exempt) else full

    def _shadow(self, full: str) -> str:
        drive, rest = os.path.splitdrive(full)
        return os.path.join(self._root, drive.strip(":\\"), rest.lstrip(os.sep))

    def _is_deleted(self, full: str) -> bool:
        """Whether the disk's own copy is hidden. The script may since have made another."""
        while self._deleted:
            if full in self._deleted:
                return True
            if full == (full := os.path.dirname(full)):
                break
        return False

    def _make_folder(self, folder: str) -> None:
        if not _mode(folder):
            self._make_folder(os.path.dirname(folder))
            try:
                _mkdir(folder)
            except FileExistsError:  # another of the script's processes was quicker
                return

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # it goes through `os.open`, and `file` may be no more than a hint
            return _open(file, mode, *args, **kwargs)
        if set(mode).isdisjoint("wax+"):
            return _open(self.for_reading(file), mode, *args, **kwargs)
        return _open(self.for_changing(file, keep_content="w" not in mode), mode, *args, **kwargs)

    def _for_flags(self, path: Any, flags: int, options: dict[str, Any]) -> Any:
        if options.get("dir_fd") is not None:
            return path
        return self.for_changing(path, not flags & os.O_TRUNC) if flags & _WRITING_FLAGS else self.for_reading(path)

    def _listdir(self, path: Any = ".") -> list[Any]:
        reads.note(full := self._covered("." if path is None else path), listed=True)
        if full is None or not (self._deleted or _mode(self._shadow(full))):
            return _listdir(path)
        names = {name for folder in (full, self._shadow(full)) if _mode(folder) for name in _listdir(folder)}
        _stat(self.for_reading(path))
        return sorted(name for name in names if _mode(self.for_reading(os.path.join(full, name))))

    def _scandir(self, path: Any = ".") -> Any:
        reads.note(full := self._covered(path), listed=True)
        if full is None or not (self._deleted or _mode(self._shadow(full))):
            return _scandir(path)
        return Listing([Entry(os.fsdecode(path), name) for name in self._listdir(path)])

    def _remove(self, real: Callable[..., None], path: Any, **options: Any) -> None:
        full = self._covered(path)
        if full is None or options.get("dir_fd") is not None:
            return real(path, **options)
        _lstat(self.for_reading(path))
        if real is _rmdir and self._listdir(path):
            raise _error(errno.ENOTEMPTY, path)
        if _mode(self._shadow(full)):
            real(self._shadow(full))
        if _mode(full):
            self._announce(full)
        return self._deleted.add(full)

    def _rmtree(self, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any) -> None:
        if (full := self._covered(path)) is None:
            return _rmtree(path, ignore_errors, *args, **kwargs)
        if not ignore_errors:
            _stat(self.for_reading(path))
        _rmtree(self._shadow(full), ignore_errors=True)
        if _mode(full):
            self._announce(full)
        return self._deleted.add(full)

    def _rename(self, source: Any, destination: Any, **options: Any) -> None:
        _rename(self.for_writing(source), self.for_changing(destination, keep_content=False), **options)
        if full := self._covered(source):
            self._deleted.add(full)

    def _linker(self, real: Callable[..., None]) -> Callable[..., None]:
        def link(source: Any, destination: Any, *args: Any, **kwargs: Any) -> None:
            # Link to a copy: a write through the link would otherwise reach the original.
            relative_to = os.path.dirname(destination) if real.__name__ == "symlink" else ""
            real(self.for_writing(os.path.join(relative_to, source)), self.for_writing(destination), *args, **kwargs)

        return link


def _redirect(real: Callable[..., Any], place: Callable[[Any], Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def redirected(path: Any, *args: Any, **kwargs: Any) -> Any:
        return real(path if kwargs.get("dir_fd") is not None else place(path), *args, **kwargs)

    return redirected


def _diverted(real: Callable[..., Any], position: int, name: str, place: Callable[[Any], Any]) -> Callable[..., Any]:
    @functools.wraps(real, updated=())
    def diverted(*args: Any, **kwargs: Any) -> Any:
        if name in kwargs:
            return real(*args, **{**kwargs, name: place(kwargs[name])})
        return real(*args[:position], *map(place, args[position : position + 1]), *args[position + 1 :], **kwargs)

    return diverted


class Entry:
    """An `os.DirEntry` of the merged view."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, **_: bool) -> bool:
        return os.path.isdir(self.path)

    def is_file(self, **_: bool) -> bool:
        return os.path.isfile(self.path)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def stat(self, **_: bool) -> os.stat_result:
        return os.stat(self.path)


class Listing:
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "Listing":
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
