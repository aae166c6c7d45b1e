"""The values that a project's YAML and JSON files give a model, Hydra's among them."""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchdoctor.records.common import Span
from torchdoctor.source import folders, mentions, reading

MAX_FILES, MAX_SECTIONS = 40, 500
_PATTERNS = ("*config*.json", "conf*/*.json", "*.y*ml", "conf*/**/*.y*ml", "cfg*/**/*.y*ml", "options/**/*.y*ml")
_NAMING = ("_target_", "target", "class_path", "type", "name", "arch", "model")
_HOLDING = ("params", "init_args", "args", "kwargs")
_OF_TOOLS = re.compile(r"\..*|(environment|docker-compose|mkdocs|action|codecov|meta)\b.*")
_FLOAT = re.compile(r"\d+(\.\d*)?e-?\d+")  # YAML 1.1 reads `1e-3` as text


def values_for(name: str, file: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the nearest file, whatever they are for; and those of a section that names this class."""
    contents = map(_content, _near(file))
    files = [
        list(itertools.islice(_sections(content), MAX_SECTIONS)) for content in contents if isinstance(content, dict)
    ]
    named = ((sections, each) for sections in files for each in sections if _names(each, name))
    sections, own = next(named, (files[0] if files else [], {}))
    own = next((own[key] for key in _HOLDING if isinstance(own.get(key), dict)), own)
    return {key: value for section in sections[::-1] for key, value in _plain(section).items()}, _plain(own)


def source_of(call: Span | None, key: str, value: object) -> Span | None:
    """The one line of YAML that sets this, where the call does not spell it out. Otherwise the call."""
    node = mentions.node_at(call) if call else None
    given = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)] if node else []
    if call is None or any(type(each) is type(value) and each == value for each in given):
        return call
    setting = re.compile(rf"[\s-]*(?:{key})\s*:\s*[\"']?([^\s\"'#]+)")
    places = [
        Span(str(path), number)
        for path in _near(call.file)
        if path.suffix != ".json" and _content(path)
        for number, line in enumerate(reading.lines(str(path)), 1)
        if (match := setting.match(line)) and _spells(match[1], value)
    ]
    return places[0] if len(places) == 1 else call


def _spells(text: str, value: object) -> bool:
    with contextlib.suppress(ValueError):
        return float(text) == value
    return text.lower() == str(value).lower()


def _near(file: str) -> list[Path]:
    top = folders.project_of(file)
    above = (folder for folder in Path(file).parents if folder.is_relative_to(top))
    paths = (path for folder in above for pattern in _PATTERNS for path in sorted(folder.glob(pattern)))
    return list(
        itertools.islice(dict.fromkeys(path for path in paths if not _OF_TOOLS.fullmatch(path.name)), MAX_FILES)
    )


def _content(path: Path) -> Any:
    import yaml

    with contextlib.suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        if path.stat().st_size < reading.MAX_FILE_BYTES // 16:
            return (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    return None


def _sections(content: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    """The outermost first. With an alias, YAML can hold itself."""
    pending = [content]
    for section in pending:
        yield section
        pending += [value for value in section.values() if isinstance(value, dict)]


def _names(section: dict[Any, Any], name: str) -> bool:
    given = (section.get(key) for key in _NAMING)
    return any(isinstance(each, str) and each.rpartition(".")[2].lower() == name.lower() for each in given)


def _plain(section: dict[Any, Any]) -> dict[str, Any]:
    """Less Hydra's interpolations and missing values, and all that nests."""

    def is_scalar(value: Any) -> bool:
        return isinstance(value, int | float) or (isinstance(value, str) and "${" not in value and value != "???")

    def is_list(value: Any, depth: int = 2) -> bool:
        return (
            depth > 0
            and isinstance(value, list)
            and len(value) < 100
            and all(is_scalar(v) or is_list(v, depth - 1) for v in value)
        )

    values = {str(key): value for key, value in section.items() if is_scalar(value) or is_list(value)}
    return {key: float(v) if isinstance(v, str) and _FLOAT.fullmatch(v) else v for key, v in values.items()}
