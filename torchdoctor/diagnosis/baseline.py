"""The baseline: the findings, gaps and peak memory that a project has accepted, and the file that holds them."""

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from torchdoctor.diagnosis import baseline_v1
from torchdoctor.diagnosis.identity import Identity
from torchdoctor.records.baseline import Footprint
from torchdoctor.records.common import UsageError
from torchdoctor.records.reasons import Reason
from torchdoctor.records.units import MIB, format_size
from torchdoctor.source import reading, repository
from torchdoctor.source.paths import is_source, shown

NAME = "torchdoctor-baseline.json"
VERSION = 2
MAX_BYTES = 64 * MIB

Key = tuple[str, str, str]  # the file, the target's name, and the command
Value = TypeVar("Value")


@dataclass(frozen=True)
class Entry:
    """What was accepted of one target."""

    findings: tuple[Identity, ...] = ()
    gaps: frozenset[str] = frozenset()
    footprint: Footprint | None = None

    def accepts(self, reasons: Iterable[Reason]) -> bool:
        return bool(keys := gap_keys(reasons)) and keys <= self.gaps


def gap_keys(reasons: Iterable[Reason]) -> frozenset[str]:
    return frozenset(key for reason in reasons for key in reason.identity())


def key_of(file: str, name: str, command: str) -> Key:
    return os.path.realpath(file), name, command


def comparable(identity: Identity) -> Identity:
    return replace(identity.plain(), file=os.path.realpath(identity.file))


@dataclass(frozen=True)
class Baseline:
    path: Path
    entries: dict[Key, Entry] = field(default_factory=dict)

    def accepted(self) -> set[Identity]:
        return {comparable(identity) for entry in self.entries.values() for identity in entry.findings}

    def updated(self, entries: dict[Key, Entry], was_sought: Callable[[str], bool] = lambda _: True) -> "Baseline":
        """Targets that did not run and rules that were not selected keep what they had. Deleted models go."""
        kept = {key: entry for key, entry in self.entries.items() if key in entries or _still_exists(*key[:2])}
        for key, entry in entries.items():
            unsought = (identity for identity in kept.get(key, Entry()).findings if not was_sought(identity.rule))
            kept[key] = replace(entry, findings=(*entry.findings, *unsought))
        return Baseline(self.path, kept)

    def save(self) -> None:
        """Atomically: a reader sees the old file or the new one."""
        path = self.path.resolve()
        targets = [_entry_as_json(key, entry, self.path.parent) for key, entry in sorted(self.entries.items())]
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("w", encoding="utf-8", newline="\n") as file:
                    file.write(json.dumps({"version": VERSION, "targets": targets}, indent=2) + "\n")
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write {shown(str(self.path))}: {error.strerror}") from None


def _still_exists(file: str, name: str) -> bool:
    if not os.path.isfile(file):
        return file.endswith(name) and not is_source(name)  # an expression, which never had one
    return name == os.path.basename(file) or name in re.findall(r"\w+", "\n".join(reading.lines(file)))


def load(path: Path) -> Baseline:
    name = shown(str(path))
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{name} is over the limit of {format_size(MAX_BYTES)} for a baseline")
        document = json.loads(path.read_bytes())
        version = _field(document, "version", int)
        if not 1 <= version <= VERSION:
            raise UsageError(f"{name} has version {version}, and this torchdoctor reads up to {VERSION}: upgrade it")
        return Baseline(path, dict(_entry(item, path.parent, version) for item in _field(document, "targets", list)))
    except FileNotFoundError:
        raise UsageError(f"there is no baseline at {name}: write one with --update-baseline") from None
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        advice = "restore it, or delete it and write it again with --update-baseline"
        raise UsageError(f"{name} is not a baseline ({error}): {advice}") from None


def _field(item: Any, name: str, kind: type[Value], optional: bool = False) -> Value:
    value = item.get(name) if isinstance(item, dict) else None
    if value is None and optional:
        return kind()
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 1 << 80):
        what = {int: "a whole number", str: "a string", list: "a list", dict: "an object"}[kind]
        raise ValueError(f"`{name}` must be {what}")
    return value


def _entry(item: Any, folder: Path, version: int) -> tuple[Key, Entry]:
    def file_of(part: Any) -> str:
        return os.path.realpath(folder / _field(part, "file", str))

    findings = tuple(
        Identity(
            file_of(found),
            _field(found, "scope", str),
            _field(found, "rule", str),
            _field(found, "code", str),
            _field(found, "occurrence", int),
        )
        for found in _field(item, "findings", list)
    )
    footprint = None
    if memory := _field(item, "memory", dict, optional=True):
        modules = _field(memory, "modules", dict)
        sizes = tuple((path, _field(modules, path, int)) for path in modules)
        footprint = Footprint(_field(memory, "peak_bytes", int), sizes, tuple(map(str, _field(memory, "given", list))))
    key = file_of(item), _field(item, "name", str), _field(item, "command", str)
    if version == 1:
        return key, Entry(findings, baseline_v1.gap_keys(_field(item, "gap", str, optional=True)), footprint)
    return key, Entry(findings, frozenset(map(str, _field(item, "gaps", list))), footprint)


def _entry_as_json(key: Key, entry: Entry, folder: Path) -> dict[str, Any]:
    file, name, command = key
    footprint = entry.footprint
    return {
        "file": repository.path_from(folder, file),
        "name": name,
        "command": command,
        "gaps": sorted(entry.gaps),
        "findings": list(_findings_as_json(entry.findings, folder)),
        "memory": footprint
        and {"peak_bytes": footprint.peak, "given": footprint.given, "modules": dict(sorted(footprint.modules))},
    }


def _findings_as_json(identities: Iterable[Identity], folder: Path) -> Iterable[dict[str, Any]]:
    return ({**vars(found), "file": repository.path_from(folder, found.file)} for found in sorted(identities))
