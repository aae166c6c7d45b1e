"""Every monkey-patch is installed and undone here. A patch lasts as long as its process, unless a `with` holds it."""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any

_ABSENT = object()
_patches: dict[str, dict[Any, Callable[[Any], object]]] = {}


class replace:
    """Set attributes of a module or a class."""

    def __init__(self, owner: Any, /, **attributes: Any) -> None:
        self._owner, self._before = owner, {name: vars(owner).get(name, _ABSENT) for name in attributes}
        for name, value in attributes.items():
            setattr(owner, name, value)

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None:
        for name, value in self._before.items():
            delattr(self._owner, name) if value is _ABSENT else setattr(self._owner, name, value)


def around(owner: Any, *names: str) -> Callable[[Callable[..., Any]], None]:
    """Decorate a function that takes the place of each of these, and is given the real one before its arguments."""

    def install(wrapper: Callable[..., Any]) -> None:
        def wrapped(real: Any) -> Any:
            return functools.wraps(real, updated=())(lambda *args, **kwargs: wrapper(real, *args, **kwargs))

        replace(owner, **{name: wrapped(getattr(owner, name)) for name in names})

    return install


def when_imported(name: str, patch: Callable[[Any], object]) -> None:
    """Patch a library without importing it: now, if the user's code has. Asking twice for one patch is harmless."""
    if not _patches:
        sys.meta_path.insert(0, _PatchOnImport())
    if (code := getattr(patch, "func", patch).__code__) not in _patches.setdefault(name, {}):
        _patches[name][code] = patch
        if name in sys.modules:
            patch(sys.modules[name])


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _patches else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                for patch in list(_patches[name].values()):
                    patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec
