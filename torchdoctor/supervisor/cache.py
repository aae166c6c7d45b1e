"""The evidence of an earlier `check`, for as long as nothing that its workers read has changed.

Findings are not kept: suppressions, the baseline and the format are applied to the evidence each time.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import platformdirs

from torchdoctor import __version__, system
from torchdoctor.records import wire
from torchdoctor.records.crash import Died
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.job import Options, Target
from torchdoctor.records.progress import FellBack, OnDevice
from torchdoctor.records.reasons import Gap
from torchdoctor.source import marks
from torchdoctor.supervisor import checking

MOST_KEPT = 100
CLOCK_GRAIN = 0.02  # seconds: a file's times come from a coarser clock than ours
_OF_THE_MOMENT = ("timeout", "interrupted", "internal-error", "stuck", "disk-full")
_OF_THE_SHELL = {"_", "OLDPWD", "SHLVL", "COLUMNS", "LINES"}


@dataclass(frozen=True)
class Checked:
    evidence: list[Evidence]
    marks: marks.Marks
    is_current: bool = True  # false if a file was saved while it was being checked


def gather(targets: Sequence[Target], options: Options, progress: checking.Progress, is_cached: bool = True) -> Checked:
    if not options.notes_reads:
        return Checked(checking.gather(targets, options, progress), {})
    file = platformdirs.user_cache_path("torchdoctor", appauthor=False) / _key(targets, options)
    if is_cached and (earlier := _recalled(file)):
        progress("nothing has changed, so the last result is used (--no-cache)")
        return earlier
    start, consulted = time.time() - CLOCK_GRAIN, set[str]()
    evidence = checking.gather(targets, options, progress, consulted)
    own = (module.__file__ for name, module in list(sys.modules.items()) if name.startswith("torchdoctor."))
    paths = consulted.union(filter(None, own))
    checked = Checked(evidence, marks.of(paths), not marks.changed_since(paths, start))
    if is_cached and checked.is_current and wire.UNKNOWABLE not in paths and all(map(_would_repeat, evidence)):
        with contextlib.suppress(OSError):  # a read-only home, or a full disk
            _keep(checked, file)
    return checked


def _would_repeat(evidence: Evidence) -> bool:
    """Not after a crash or a timeout, nor on a real GPU, which others may be using."""
    if evidence.first(Died) or any(gap.code in _OF_THE_MOMENT for gap in evidence.of(Gap)):
        return False
    accelerators = (evidence.on(device) for device in evidence.options.devices if device != "cpu")
    was_real = any(not started.simulated for seen in accelerators for started in seen.of(OnDevice))
    return not was_real and not evidence.first(FellBack)


def _key(targets: Sequence[Target], options: Options) -> str:
    variables = sorted((name, value) for name, value in os.environ.items() if name not in _OF_THE_SHELL)
    machine = sys.executable, sys.version, sys.path, os.getcwd(), variables, system.outline()
    return hashlib.sha256(ascii((__version__, machine, _ordered(targets), _ordered(options))).encode()).hexdigest()


def _ordered(value: Any) -> Any:
    """A set's order differs from one process to the next."""
    if is_dataclass(value):
        return [_ordered(getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, list | tuple):
        return list(map(_ordered, value))
    return sorted(value) if isinstance(value, frozenset) else value


def _recalled(file: Path) -> Checked | None:
    """The marks come first, and cover our own source: evidence is only ever read by the code that wrote it."""
    with contextlib.suppress(OSError), file.open("rb") as stream:
        digest, content = stream.read(hashlib.sha256().digest_size), stream.read()
        if hashlib.sha256(content).digest() == digest:
            held, evidence = pickle.loads(content)
            return Checked(pickle.loads(evidence), held) if marks.still_hold(held) else None
    return None


def _keep(checked: Checked, file: Path) -> None:
    content = pickle.dumps((checked.marks, pickle.dumps(checked.evidence)))
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.write_bytes(hashlib.sha256(content).digest() + content)  # one that is cut short fails its digest
    for old in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-MOST_KEPT]:
        old.unlink()
