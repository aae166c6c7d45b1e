"""Take a census of what is held after each step, and name whatever holds more every time."""

import inspect
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchdoctor.records.memory import Growth, HookGrowth
from torchdoctor.source import mentions
from torchdoctor.worker import compat
from torchdoctor.worker.analyses.graphs import graph_of
from torchdoctor.worker.tracing import containers, holdings, layers, sites
from torchdoctor.worker.tracing.storages import facts

MIN_CENSUSES = 3


@dataclass(frozen=True)
class Variable:
    """Somewhere that the user's code can keep a value between steps."""

    path: str
    name: str
    value: Any
    owner: nn.Module | None = None


def variables_of(model: nn.Module) -> Iterator[Variable]:
    """Attributes and buffers, and the class attributes, globals and default arguments that forward can reach."""
    shared: dict[str, dict[str, Any]] = {}
    for prefix, module in model.named_modules():
        for name, value in (*holdings.plain_attributes(module), *module.named_buffers(recurse=False)):
            yield Variable(f"{prefix}.{name}".lstrip("."), name, value, module)
        if sites.is_users(layers.file_of(module)):
            forward = inspect.unwrap(type(module).forward)
            shared[f"{type(module).__name__}."] = dict(vars(type(module)))
            shared[""] = {**shared.get("", {}), **forward.__globals__, **_defaults(forward)}
    for prefix, namespace in shared.items():
        yield from (Variable(prefix + name, name, value) for name, value in namespace.items() if name[:2] != "__")


def outline(model: nn.Module) -> list[Any]:
    """It changes if a step leaves anything of the user's different, and so the next might go another way."""
    found: list[Any] = [*_hook_counts(model)]
    with compat.functions_off():
        for variable in variables_of(model):
            if variable.owner is None or not layers.is_builtin(variable.owner):
                for item in containers.walk(variable.value, holdings.is_users_object, newest=holdings.MAX_ITEMS):
                    parts = containers.split(item, holdings.is_users_object)[0]
                    is_number = isinstance(item, int | float)
                    is_counted = isinstance(item, torch.Tensor) and not item.is_inference()
                    found += item if is_number else id(item), len(parts), is_counted and compat.version(item)
                    found += [part for part in parts[: containers.MANY] if isinstance(part, int | float)]
    return found


def _defaults(function: Any) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))


@dataclass(frozen=True)
class _Held:
    size: int
    nodes: int


class Census:
    def __init__(self, files: Iterable[str]) -> None:
        self._files = sorted(files)
        self._history: deque[dict[str, _Held]] = deque(maxlen=8)
        self._hooks: deque[dict[str, int]] = deque(maxlen=8)
        self._described: dict[str, tuple[str, str, sites.Site | None]] = {}

    def take(self, variables: Iterable[Variable], models: Iterable[nn.Module]) -> None:
        counted: dict[str, _Held] = {}
        seen: set[Any] = set()  # each node counts once, so that many holders of one graph cost no more than one
        with compat.functions_off():
            for variable in variables:
                if isinstance(variable.value, deque) and variable.value.maxlen is not None:
                    continue
                tensors = [item for item in holdings.contents(variable.value) if isinstance(item, torch.Tensor)]
                if tensors:
                    size = sum(known.size for known in set(map(facts, tensors)))
                    counted[variable.path] = _Held(size, sum(1 for _ in graph_of(tensors, seen)))
                    assigned = variable.owner and layers.construction_of(variable.owner).assigned.get(variable.name)
                    self._described[variable.path] = variable.name, _kind(variable.value), assigned or None
            self._hooks.append({path: count for model in models for path, count in _hook_counts(model)})
        self._history.append(counted)

    def growth(self, live_bytes: Sequence[int], with_backward: bool) -> Iterator[Growth]:
        """`live_bytes` tells what a kept graph costs: its saved tensors cannot be counted from outside."""
        if len(self._history) < MIN_CENSUSES:
            return
        for path, (name, kind, assigned) in self._described.items():
            series = [census.get(path, _Held(0, 0)) for census in self._history]
            size, nodes = _least_rise([held.size for held in series]), _least_rise([held.nodes for held in series])
            if size or nodes:
                adding, emptying = mentions.growing_lines(self._files, name), mentions.emptying_lines(self._files, name)
                at = sites.span_of(assigned) if kind != "collection" and assigned else next(iter(adding), None)
                emptied = next((place for place in emptying if not at or place.line != at.line), None)
                size = max(size, _least_rise(live_bytes)) if nodes else size
                yield Growth(path, kind, at or sites.span_of(assigned), size, nodes, with_backward, emptied)  # type: ignore[arg-type]

    def hook_growth(self) -> Iterator[HookGrowth]:
        for path in self._hooks[-1] if len(self._hooks) >= MIN_CENSUSES else ():
            counts = tuple(census.get(path, 0) for census in self._hooks)
            if _least_rise(counts):
                yield HookGrowth(path, next(iter(mentions.hook_lines(self._files)), None), counts)


def _kind(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return "collection"
    return "total" if value.numel() == 1 else "buffer"


def _least_rise(series: Sequence[int]) -> int:
    """0 unless it rises at every step."""
    return max(min((after - before for before, after in itertools.pairwise(series)), default=0), 0)


def _hook_counts(model: nn.Module) -> Iterator[tuple[str, int]]:
    for path, module in model.named_modules():
        if count := sum(len(getattr(module, table)) for table in compat.HOOK_TABLES):
            yield path or type(model).__name__, count
    for path, parameter in model.named_parameters():
        if count := len(compat.tensor_hooks(parameter)):
            yield path, count
