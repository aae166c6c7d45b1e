"""Turn the command line's targets into files."""

import ast
import importlib.machinery
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence

from torchdoctor.records.common import UsageError
from torchdoctor.records.job import Target
from torchdoctor.source.paths import is_source
from torchdoctor.source.reading import Unreadable, parse, read

MAX_FILES = 5000
MAX_SEARCHED = 50_000
_NAMED = re.compile(r"(.+):([^\W\d]\w*)")
_MODEL_WORDS = re.compile(r"\bnn\b|\b(torchvision|timm|transformers)\b|Module\b")


def expand(arguments: Sequence[str]) -> list[Target]:
    targets = list(dict.fromkeys(target for argument in arguments or ["."] for target in _expand(argument)))
    if len(targets) > MAX_FILES:
        raise UsageError(f"{len(targets):,} files is over the limit of {MAX_FILES:,}: name a smaller folder")
    return targets


def _expand(argument: str) -> Iterator[Target]:
    if os.path.isdir(argument):
        from torchdoctor.source import parts  # these bring pathspec, which is slow to import
        from torchdoctor.source.folders import source_files

        files = list(itertools.islice(source_files(argument), MAX_SEARCHED + 1))
        if len(files) > MAX_SEARCHED:
            raise UsageError(f"{argument} is over the limit of {MAX_SEARCHED:,} source files: name a smaller folder")
        yield from parts.marked([Target(file, searched=True) for file in files if _may_hold_a_model(file)])
        return
    named = None if os.path.exists(argument) else _NAMED.fullmatch(argument)
    location, name = (named[1], named[2]) if named else (argument, None)
    if os.path.isfile(location):
        yield Target(os.path.abspath(location), name)
    elif name and not is_source(location) and (file := module_file(location)):
        yield Target(file, name, module=location)
    else:
        raise UsageError(f"no such file{', module' if name else ''} or folder: {location}")


def _may_hold_a_model(file: str) -> bool:
    try:
        text = read(file)
    except Unreadable:
        return True  # to be reported
    if _MODEL_WORDS.search(text):
        return True
    try:
        return any(isinstance(node, ast.FunctionDef) and node.name == "forward" for node in ast.walk(parse(file)))
    except Unreadable:
        return "def forward" in text


def module_file(dotted: str) -> str | None:
    """Find a module without importing its parents, which `importlib.util.find_spec` would do."""
    search: Sequence[str] = [os.getcwd(), *sys.path]
    spec = None
    for part in dotted.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, search) if part.isidentifier() else None
        if spec is None:
            return None
        search = list(spec.submodule_search_locations or ())
    return spec.origin if spec and spec.origin and spec.origin.endswith(".py") else None
