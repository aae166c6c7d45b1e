"""The source files in a folder, and the project that a file belongs to."""

import os
from collections.abc import Iterator
from pathlib import Path

import pathspec

from torchdoctor.source.paths import is_source

_SKIPPED = {"__pycache__", "node_modules", "site-packages", "build", "dist"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")
_Ignores = list[tuple[Path, pathspec.GitIgnoreSpec]]


def project_of(file: str) -> Path:
    """The nearest folder that looks like a project's top, else the working folder if it is above, else the file's."""
    folders = Path(file).parents
    marked = (folder for folder in folders if any((folder / mark).exists() for mark in _PROJECT_MARKS))
    return next(marked, Path.cwd() if Path.cwd() in folders else folders[0])


def source_files(folder: str) -> Iterator[str]:
    """Less hidden folders, environments, and what git ignores."""
    top = Path(os.path.abspath(folder))
    repository = next((above for above in (top, *top.parents) if (above / ".git").exists()), top)
    inherited = [rules for above in top.parents[::-1] if above.is_relative_to(repository) for rules in _rules_in(above)]
    # A folder that is asked for by name is wanted, even if git ignores it.
    ignores = {top: [] if _is_ignored(top, inherited, is_folder=True) else inherited}
    for name, folders, files in os.walk(top):
        parent = Path(name)
        rules = ignores.pop(parent) + _rules_in(parent)
        folders[:] = sorted(
            f for f in folders if not _is_skipped(parent / f) and not _is_ignored(parent / f, rules, True)
        )
        ignores.update((parent / child, rules) for child in folders)
        sources = (parent / file for file in sorted(files) if is_source(file))
        yield from (str(file) for file in sources if file.is_file() and not _is_ignored(file, rules, is_folder=False))


def _rules_in(folder: Path) -> _Ignores:
    try:
        lines = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
        return [(folder, pathspec.GitIgnoreSpec.from_lines(lines))]
    except (OSError, ValueError):
        return []


def _is_ignored(path: Path, rules: _Ignores, is_folder: bool) -> bool:
    """The nearest file that has a say decides."""
    for folder, spec in rules[::-1]:
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


def _is_skipped(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS)
    return is_environment or folder.name.startswith(".") or folder.name in _SKIPPED
