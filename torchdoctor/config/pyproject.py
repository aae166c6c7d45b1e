"""Find the nearest `[tool.torchdoctor]` and read it. Every mistake is named with its file and key."""

import difflib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchdoctor.config import values
from torchdoctor.config.settings import Listed, Settings
from torchdoctor.diagnosis.policy import check_names
from torchdoctor.planning import cards
from torchdoctor.records.common import UsageError, unknown_name
from torchdoctor.records.units import MIB, format_size, parse_size
from torchdoctor.source.paths import shown

NAME = "pyproject.toml"
MAX_BYTES = MIB
Readers = dict[str, Callable[[Any], Any]]


def load() -> Settings:
    """Tables further up are not merged in, and the search ends at the top of the repository."""
    here = Path.cwd()
    for folder in here, *here.parents:
        file = folder / NAME
        try:
            if file.is_file() and (table := table_in(file)) is not None:
                return from_table(table, file)
        except UsageError as error:
            raise UsageError(f"{shown(str(file))}: {error}") from None
        if (folder / ".git").exists():
            break
    return Settings()


def table_in(file: Path) -> Any:
    """None if it has none. A broken file is no concern of ours unless it mentions us."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}") from None
    try:
        tools = parse(content).get("tool")
    except UsageError:
        if b"torchdoctor" in content.replace(b"\0", b""):  # in UTF-16 too
            raise
        return None
    if not isinstance(tools, dict):
        return None
    if "torchdoctor" in tools:
        return tools["torchdoctor"]
    if near := [name for name in tools if difflib.get_close_matches(name.lower(), ["torchdoctor"], cutoff=0.9)]:
        raise UsageError(f"unknown table `[tool.{near[0]}]`: did you mean `[tool.torchdoctor]`?")
    return None


def parse(content: bytes) -> dict[str, Any]:
    import tomlkit

    if len(content) > MAX_BYTES:
        raise UsageError(f"it is over the limit of {format_size(MAX_BYTES)}")
    try:
        return tomlkit.parse(content.decode("utf-8-sig")).unwrap()
    except UnicodeError:
        raise UsageError("it is not UTF-8 text, which TOML must be") from None
    except (tomlkit.exceptions.TOMLKitError, ValueError, RecursionError) as error:
        raise UsageError(f"it is not valid TOML: {error}") from None


def from_table(table: Any, file: Path) -> Settings:
    return Settings(file, root=file.parent, **_fields(table, _SETTINGS))


def _fields(table: Any, readers: Readers) -> dict[str, Any]:
    fields = {}
    for key, value in _expect(table, dict, "a table").items():
        if key not in readers:
            if key in _SETTINGS:  # TOML puts every key after `[[...]]` into that entry
                raise UsageError(f"`{key}` is not set for one target: move it up, under `[tool.torchdoctor]`")
            if key in _LISTED:
                raise UsageError(f"`{key}` is set for each entry of `targets`: {{ target = ..., {key} = ... }}")
            raise unknown_name("setting", key, readers, f"choose among {', '.join(readers)}")
        try:
            fields[key.replace("-", "_")] = readers[key](value)
        except UsageError as error:
            raise UsageError(f"`{key}`: {error}") from None
    return fields


def _expect(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise UsageError(f"expected {what}, not `{str(value)[:60]}`")
    return value


def _string(value: Any) -> str:
    if not _expect(value, str, "a string").strip() or "\0" in value:
        raise UsageError("expected some text")
    return str(value)


def _strings(value: Any) -> tuple[str, ...]:
    """One string stands for a list of one."""
    return tuple(map(_string, [value] if isinstance(value, str) else _expect(value, list, "a list of strings")))


def _checked(read: Callable[[Any], Any], check: Callable[[Any], object]) -> Callable[[Any], Any]:
    def reader(value: Any) -> Any:
        check(result := read(value))
        return result

    return reader


def _number(kinds: tuple[type, ...], what: str) -> Callable[[Any], float]:
    def reader(value: Any) -> float:
        if type(value) not in kinds or not 0 < value <= values.MAX_STEPS:
            raise UsageError(f"expected {what} above 0 and up to {values.MAX_STEPS:,}, not `{str(value)[:60]}`")
        return value

    return reader


def _patterns(value: Any) -> tuple[str, ...]:
    import pathspec

    patterns = tuple(pattern.removeprefix(".") if pattern[:2] == "./" else pattern for pattern in _strings(value))
    try:
        pathspec.GitIgnoreSpec.from_lines(patterns)
    except ValueError as error:
        raise UsageError(f"{error}: write patterns as in .gitignore") from None
    return patterns


def _severity(value: Any) -> str:
    if value not in ("error", "warning"):
        raise UsageError(f"expected error or warning, not `{str(value)[:60]}`")
    return str(value)


def _listed(value: Any) -> Listed:
    if isinstance(value, str):
        return Listed(_string(value))
    fields = _fields(value, _LISTED)
    if "target" not in fields:
        raise UsageError('each entry needs a `target`, such as "model.py:Net"')
    return Listed(**fields)


def _targets(value: Any) -> tuple[Listed, ...]:
    listed = tuple(map(_listed, [value] if isinstance(value, str | dict) else _expect(value, list, "a list")))
    calls: dict[str, Listed] = {}
    for entry in listed:
        if (entry.init or entry.inputs) and calls.setdefault(entry.target, entry) != entry:
            raise UsageError(f"`{entry.target}` is listed twice: for a second size, name a function that builds it")
    return listed


_names = _checked(lambda value: values.words(_strings(value)), check_names)
_LISTED: Readers = {
    "target": _string,
    "init": _checked(lambda value: _expect(value, str, "a string"), lambda init: values.check_spelling(init, ())),
    "inputs": _checked(_strings, lambda inputs: values.check_spelling(None, inputs)),
}
_SETTINGS: Readers = {
    "targets": _targets,
    "exclude": _patterns,
    "device": lambda value: values.devices(_strings(value)),
    "steps": _number((int,), "a whole number"),
    "timeout": _number((int, float), "a number of seconds"),
    "gpu": _checked(_string, lambda name: name.lower() == "local" or cards.named(name)),
    "gpu-memory": _checked(_string, parse_size),
    "select": _names,
    "ignore": _names,
    "fail-on": _severity,
    "allow-unchecked": lambda value: _expect(value, bool, "true or false"),
    "stand-in": lambda value: _expect(value, bool, "true or false"),
    "baseline": _string,
    "max-growth": _checked(str, values.share),
}
