"""What the script's running code has in its variables."""

import argparse
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from torchdoctor.worker.tracing import holdings, sites

ATTRIBUTE_DEPTH = 2


@dataclass(frozen=True)
class Binding:
    path: str
    value: Any
    code: types.CodeType | None = None  # the function that it is local to

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


def user_frames() -> list[types.FrameType]:
    """Innermost first."""
    frames = []
    frame = sites.user_frame(sys._getframe(1))
    while frame:
        frames.append(frame)
        frame = sites.user_frame(frame.f_back)
    return frames


def locals_of(frame: types.FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    copy = dict(snapshot)
    # Before Python 3.13 the frame keeps the snapshot, which would keep this step's tensors alive into the next.
    # A count above 3 means that the script holds it too, from `locals()`.
    if type(snapshot) is dict and snapshot is not frame.f_globals and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return copy


def bindings() -> Iterator[Binding]:
    """Globals, then locals from the outermost call in, with the attributes of the user's own objects."""
    frames = user_frames()[::-1]
    modules = {id(scope): scope for scope in (vars(sys.modules["__main__"]), *(frame.f_globals for frame in frames))}
    scopes: list[tuple[dict[str, Any], types.CodeType | None]] = [(scope, None) for scope in modules.values()]
    scopes += [(locals_of(frame), frame.f_code) for frame in frames if frame.f_code.co_name != "<module>"]
    opened: set[int] = set()
    for scope, code in scopes:
        for name, value in list(scope.items()):
            if not name.startswith(("__", ".")):
                yield from _with_attributes(Binding(name, value, code), opened, ATTRIBUTE_DEPTH)


def _with_attributes(binding: Binding, opened: set[int], depth: int) -> Iterator[Binding]:
    value = binding.value
    is_plain = issubclass(type(value), argparse.Namespace) or holdings.is_users_object(value)
    if not (depth and is_plain and type(value).__dictoffset__) or isinstance(value, (nn.Module, *holdings.CONTAINERS)):
        yield binding
    elif id(value) not in opened:
        opened.add(id(value))
        for name, part in list(vars(value).items()):
            yield from _with_attributes(Binding(f"{binding.path}.{name}", part), opened, depth - 1)


def name_of(value: object) -> str | None:
    return next((binding.path for binding in bindings() if binding.value is value and binding.path != "self"), None)
