"""Whether a file is code and whose, and how its path is shown."""

import functools
import os
import sysconfig

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def is_library(file: str) -> bool:
    parts = file.split(os.sep)
    return file.startswith((_OURS, _STANDARD_LIBRARY, "<")) or "site-packages" in parts or "dist-packages" in parts


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_source(file: str) -> bool:
    return file.lower().endswith((".py", ".ipynb"))


def shown(file: str) -> str:
    """Relative to the working folder, with forward slashes."""
    try:
        return os.path.relpath(file).replace(os.sep, "/")
    except ValueError:  # on another drive
        return file
