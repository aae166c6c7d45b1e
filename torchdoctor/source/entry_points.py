"""A project's training scripts, and how its README starts them."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from torchdoctor.source import folders, reading
from torchdoctor.source.call_sites import Project

_IMPORT = re.compile(r"^\s*(?:from|import)\s+(?:[^\n(#]*\([^)]*|[^\n#]*)", re.M)
_IMPORTS_BY_NAME = re.compile(r"\b(import_module|__import__|instantiate|LightningCLI)\(")
_TRAINS = re.compile(r"\.backward\(|\.fit\(|\b[Tt]rainer\b|LightningCLI")
_STARTS = re.compile(r"__name__\s*==|^(for|while|with) |^\w[\w.]*\(", re.M)
_USUAL_NAME = re.compile(r"train|main|^run|finetune")
_OTHER_WORK = re.compile(r"test|eval|infer|predict|demo|setup|sample|visual|__init__")
_PLACEHOLDER = re.compile(r"[<{$]|\[[a-zA-Z-]|\.\.\.$")


def training_scripts(project: Project) -> list[str]:
    """The likeliest first. A name only orders them, and only a run tells what one does."""
    stems = {file: Path(file).stem.lower() for file in project.texts if file.endswith(".py")}
    found = (
        file
        for file, stem in stems.items()
        if not _OTHER_WORK.search(stem) and _STARTS.search(text := project.texts[file])
        if _TRAINS.search(text) or (_USUAL_NAME.search(stem) and "train" in text.lower())
    )
    return sorted(found, key=lambda file: (stems[file] not in ("train", "main"), not _USUAL_NAME.search(stems[file])))


def that_use(file: str, builds_it: bool) -> list[str]:
    """The scripts that import this file, directly or not; and the file itself, if it builds the model."""
    project = Project(file)
    if not (scripts := [script for script in training_scripts(project) if builds_it or script != file]):
        return []
    imports = {other: set(re.findall(r"\w+", " ".join(_IMPORT.findall(text)))) for other, text in project.texts.items()}
    users = [file]
    for used in users:
        users += [
            other for other in imports if other not in users and _may_import(other, imports[other], used, project)
        ]
    return sorted(
        (script for script in scripts if script in users),
        key=lambda script: (script != file, not _is_above(script, file)),
    )


def _is_above(script: str, file: str) -> bool:
    return Path(script).parent in Path(file).parents


def _may_import(importer: str, names: set[str], file: str, project: Project) -> bool:
    path, text = Path(file), project.texts[importer]
    if path.stem == "__init__":
        return path.parent.name in names
    if path.parent == Path(importer).parent:
        return path.stem in names
    if _IMPORTS_BY_NAME.search(text) and _is_above(importer, file):
        return True
    has_its_own = Path(importer).with_name(path.name).exists()
    return path.stem in names and (path.parent.name in names or not has_its_own)


def _folders_above(script: str) -> list[Path]:
    top = folders.project_of(script)
    return [folder for folder in Path(script).parents if folder.is_relative_to(top)]


def readmes_of(script: str) -> list[Path]:
    named = (file for folder in _folders_above(script) for file in sorted(folder.glob("[Rr][Ee][Aa][Dd][Mm][Ee]*")))
    return [file for file in named if file.is_file()]


def documented(script: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The working folder and the arguments of each command in a README that starts it, and has no blank to fill."""
    above = _folders_above(script)
    for readme in readmes_of(script):
        with readme.open(encoding="utf-8-sig", errors="replace") as stream:
            text = re.sub(r"\\\s*\n", " ", stream.read(reading.MAX_FILE_BYTES))
        for path, rest in re.findall(
            rf"\bpython[\d.]* +(?:-u +)?((?:\S*/)?{re.escape(Path(script).name)})([^\n`#|&>]*)", text
        ):
            folder = next((str(each) for each in above if os.path.normpath(each / path) == script), None)
            if folder and not _PLACEHOLDER.search(rest.strip()):
                with contextlib.suppress(ValueError):  # a quote that is never closed
                    yield folder, tuple(shlex.split(rest.replace("\\", "/")))
