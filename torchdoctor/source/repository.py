"""Paths as a code host knows them: from the top of the repository, whichever folder the command ran in."""

import os
from pathlib import Path


def root() -> Path:
    """The working folder, outside a repository."""
    here = Path.cwd().resolve()
    return next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)


def path_from(folder: Path, file: str) -> str:
    try:
        return Path(os.path.relpath(os.path.realpath(file), os.path.realpath(folder))).as_posix()
    except ValueError:  # on another drive
        return Path(file).as_posix()


def path_of(file: str) -> str:
    return path_from(root(), file)
