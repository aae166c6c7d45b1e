"""Put verified edits on the disk, or into a patch."""

import contextlib
import difflib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from torchdoctor.records.common import UsageError
from torchdoctor.source import folders, repository, stored
from torchdoctor.source.paths import shown


def write(contents: Mapping[str, bytes]) -> None:
    """Every file is written beside its place before any is replaced, so a full disk changes none."""
    staged: dict[str, str] = {}
    try:
        for path, content in contents.items():
            descriptor, staged[path] = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".torchdoctor-")
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            with contextlib.suppress(OSError, AttributeError):  # it takes privileges, and Windows has no owners
                shutil.chown(staged[path], os.stat(path).st_uid, os.stat(path).st_gid)
            shutil.copymode(path, staged[path])
        for path in contents:
            if Path(path).read_bytes() != stored.original(path):
                raise UsageError(f"{shown(path)} has changed since it was read, so nothing was written: run it again")
            if not os.access(path, os.W_OK):
                raise UsageError(f"{shown(path)} is read-only, so nothing was written")
        for path in contents:
            os.replace(staged[path], path)
    except OSError as error:
        raise UsageError(f"cannot write {shown(path)}: {error.strerror}") from None
    finally:
        for temporary in staged.values():
            Path(temporary).unlink(missing_ok=True)


def patch(contents: Mapping[str, bytes]) -> bytes:
    """As `git diff` would print it."""
    rows = []
    for path, content in sorted(contents.items()):
        top = repository.root() if repository.root() in Path(path).parents else folders.project_of(path)
        old, new = (_quoted(f"{side}/{repository.path_from(top, path)}") for side in "ab")
        tab = b"\t" * (b" " in old)
        before, after = (io.BytesIO(each).readlines() for each in (stored.original(path), content))
        rows += [
            b"diff --git %s %s\n" % (old, new),
            *difflib.diff_bytes(difflib.unified_diff, before, after, old + tab, new + tab),
        ]
    return b"".join(row if row.endswith(b"\n") else row + b"\n\\ No newline at end of file\n" for row in rows)


def _quoted(name: str) -> bytes:
    spelt = json.dumps(name, ensure_ascii=False)
    return os.fsencode(name if spelt[1:-1] == name else spelt)
