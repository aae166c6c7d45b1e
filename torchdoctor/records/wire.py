"""How records travel: appended to a file in the job's own folder.

A file, unlike a pipe, never blocks its writer, outlives it, and can be opened by every process that the job starts.
"""

import os
import pickle
from dataclasses import dataclass
from typing import Any

JOB, RECORDS, STACK, OUTPUT = "job", "records", "stack", "output"
UNKNOWABLE = "?"  # in place of a path: another program has run, and may have read anything
_HEADER = 4


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Exited:
    code: int  # negative for a signal


@dataclass(frozen=True)
class Consulted:
    paths: tuple[str, ...]  # a folder that was listed ends with a separator


class Writer:
    def __init__(self, folder: str) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        self._descriptor = os.open(os.path.join(folder, RECORDS), flags)

    def send(self, record: object) -> None:
        body = pickle.dumps(record)
        os.write(self._descriptor, len(body).to_bytes(_HEADER, "big") + body)  # one write, so writers never interleave

    def close(self) -> None:
        os.close(self._descriptor)


class Reader:
    def __init__(self, folder: str) -> None:
        self._file = open(os.path.join(folder, RECORDS), "a+b", buffering=0)  # noqa: SIM115
        self._file.seek(0)
        self._pending = b""

    def receive(self) -> list[Any]:
        """The records that have arrived whole since the last call."""
        data, start, records = self._pending + self._file.read(), 0, []
        while (body := start + _HEADER) <= len(data):
            end = body + int.from_bytes(data[start:body], "big")
            if end > len(data):
                break
            records.append(pickle.loads(data[body:end]))
            start = end
        self._pending = data[start:]
        return records

    def close(self) -> None:
        self._file.close()
