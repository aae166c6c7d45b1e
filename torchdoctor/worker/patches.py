"""Patch a library if the user's code imports it, without importing it ourselves."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any

_patches: dict[str, Callable[[Any], None]] = {}


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Now, if it has been imported already. Only the first patch for a module counts."""
    if not _patches:
        sys.meta_path.insert(0, _PatchOnImport())
    if name not in _patches:
        _patches[name] = patch
        if name in sys.modules:
            patch(sys.modules[name])


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _patches else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _patches[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec
