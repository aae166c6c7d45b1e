"""The one way to look inside what a model takes, returns or holds. pytree does the taking apart, where it can."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from torchdoctor.worker import compat

Opens = Callable[[Any], bool] | None  # which objects, other than containers, to look inside
MAX_DEPTH = 6
MANY, LONG = 16, 1000
_ATOMS = {int, float, bool, str, bytes, type(None), slice, torch.dtype, torch.Size}
_LEAVES, _SEQUENCES = (torch.Tensor, nn.Module, type), (list, tuple)


def split(value: Any, opens: Opens = None) -> tuple[Sequence[Any], Callable[[list[Any]], Any] | None]:
    """Its parts, and how to make one like it from others. A leaf has neither."""
    kind = type(value)
    if kind in _ATOMS or issubclass(kind, _LEAVES):
        return (), None
    if node := compat.pytree_node(value):
        parts, context = node.flatten_fn(value)
        return parts, lambda new: node.unflatten_fn(new, context)
    if issubclass(kind, list | tuple | set | frozenset | deque):
        return list(value), kind
    if issubclass(kind, dict):
        return list(dict.values(value)), lambda new: _refilled(value, new, lambda twin: twin)
    if opens and opens(value) and kind.__dictoffset__:
        return list(vars(value).values()), lambda new: _refilled(value, new, vars)
    return (), None


def _refilled(value: Any, parts: list[Any], table_of: Callable[[Any], dict[Any, Any]]) -> Any:
    table = table_of(twin := copy.copy(value))
    table.update(zip(list(table), parts, strict=True))
    return twin


def walk(value: Any, opens: Opens = None, depth: int = MAX_DEPTH, newest: int = 0) -> Iterator[Any]:
    """The value and all that is inside it. With `newest`, only the last so many parts of each: it may be a data set."""
    yield value
    if not depth or isinstance(value, torch.Tensor):
        return
    parts = value if type(value) is tuple else split(value, opens)[0]
    is_raw_data = len(parts) > MANY and type(value) is list and type(parts[0]) in (int, float, str)
    for part in () if is_raw_data else parts[-newest:]:
        if type(part) not in _ATOMS:
            yield from walk(part, opens, depth - 1, newest)


def mapped(value: Any, change: Callable[[Any], Any], opens: Opens = None, only: Sequence[type] = ()) -> Any:
    """A copy with every leaf changed. With `only`, any other container is a leaf, and so is a long one."""
    is_leaf = only and (type(value) not in only or len(value) > LONG)
    parts, rebuild = ((), None) if is_leaf else split(value, opens)
    return rebuild([mapped(part, change, opens, only) for part in parts]) if rebuild else change(value)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return mapped(value, lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    """Among the arguments or results of a call into torch. Nearly all are flat, and it is asked at every call."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += [item for item in walk(value) if isinstance(item, torch.Tensor)]
    return found


def tensors_within(value: Any) -> Iterator[torch.Tensor]:
    """In whatever a model takes or returns: dataclasses and distributions too."""
    return (item for item in walk(value, lambda item: not callable(item)) if isinstance(item, torch.Tensor))
