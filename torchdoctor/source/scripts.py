"""Find the script that a command line names, and the device that it asks for."""

import ast
import os
import sys
from collections.abc import Iterator, Sequence

from torchdoctor.records.common import UsageError
from torchdoctor.records.job import Target
from torchdoctor.source import mentions, reading, targets

MAX_FILES = 200
_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}


def locate(words: Sequence[str], module: str | None = None) -> tuple[Target, tuple[str, ...]]:
    """The script and its own arguments, from what would follow `python` or `python -m MODULE`."""
    name = module or (words[0] if words else None)
    if name is None:
        raise UsageError("name the script to run, as in `torchdoctor run train.py -- --epochs 3`")
    if name in _LAUNCHERS:
        raise UsageError("name the script itself, as in `torchdoctor run --nproc-per-node 2 train.py`")
    if module:
        file = targets.module_file(module)
        if file and os.path.basename(file) != "__init__.py":
            return Target(file, module=module), tuple(words)
        if file := targets.module_file(f"{module}.__main__"):
            return Target(file, module=module), tuple(words)
        raise UsageError(f"no module that can be run is named {module}")
    file = os.path.join(name, "__main__.py") if os.path.isdir(name) else name
    if not os.path.isfile(file):
        raise UsageError(f"no such file: {file}")
    return Target(os.path.abspath(file)), tuple(words[1:])


def accelerators(target: Target, arguments: Sequence[str]) -> tuple[str, ...]:
    """Those that the script, its arguments or the files beside it name, with the one that it would use first."""
    flagged = {word for argument in arguments for word in argument.replace("=", "-").split("-")} & {"mps"}
    named = flagged.union(*map(mentions.accelerators, own_files(target)))
    return tuple(sorted(named, reverse=bool(flagged) or sys.platform == "darwin"))


def own_files(target: Target) -> list[str]:
    files, root = [target.file], os.getcwd() if target.module else os.path.dirname(target.file)
    for file in files:
        if len(files) < MAX_FILES:
            files += {found for found in _imported(file, root) if os.path.isfile(found)}.difference(files)
    return files


def _imported(file: str, root: str) -> Iterator[str]:
    for node in ast.walk(reading.tree_or_empty(file)):
        if isinstance(node, ast.Import):
            base, modules = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = os.path.join(file, *[".."] * node.level) if node.level else root
            modules = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
        else:
            continue
        for module in modules:
            path = os.path.normpath(os.path.join(base, *module.split(".")))
            yield from (path + ".py", os.path.join(path, "__init__.py"))
