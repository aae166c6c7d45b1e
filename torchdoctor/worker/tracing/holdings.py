"""What a model holds outside its registered parameters, buffers and children, and under which name."""

import contextlib
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchdoctor.records.device import Holder, HolderKind
from torchdoctor.worker import compat
from torchdoctor.worker.tracing import containers, layers, sites
from torchdoctor.worker.tracing.storages import Facts, facts

CONTAINERS = (list, tuple, set, frozenset, dict, deque)
MAX_DEPTH = 4
MAX_ITEMS = 2000


@dataclass(frozen=True)
class Holding:
    """A module or tensor in a plain attribute of `owner`, perhaps inside containers."""

    value: Any
    owner: nn.Module
    attribute: str
    path: str
    container: str | None

    def holder(self, kind: HolderKind) -> Holder:
        at = sites.span_of(layers.site_of_attribute(self.owner, self.attribute))
        return Holder(kind, self.path, self.container, at)

    @property
    def tensor_kind(self) -> HolderKind:
        if not self.value.requires_grad:
            return "tensor"
        return "parameter" if self.value.is_leaf else "derived"


def is_users_object(value: Any) -> bool:
    if isinstance(value, type | types.ModuleType):
        return False
    methods = (method for method in vars(type(value)).values() if isinstance(method, types.FunctionType))
    is_record = isinstance(value, types.SimpleNamespace) or hasattr(type(value), "__dataclass_fields__")
    return is_record or any(sites.is_users(method.__code__.co_filename) for method in methods)


def contents(value: Any, depth: int = MAX_DEPTH) -> Iterator[Any]:
    """The modules and tensors in a container, a closure or an object of the user's own."""
    for item in containers.walk(value, is_users_object, depth, MAX_ITEMS):
        if isinstance(item, nn.Module | torch.Tensor):
            yield item
        elif isinstance(item, types.FunctionType) and depth:
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # not bound yet
                    yield from contents(cell.cell_contents, depth - 1)


def plain_attributes(module: nn.Module) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(module).items() if name not in compat.MODULE_INTERNALS]


def holdings(model: nn.Module) -> Iterator[Holding]:
    """Every unregistered module and tensor, those inside unregistered modules included."""
    known: set[int] = {id(item) for item in (*model.modules(), *model.parameters(), *model.buffers())}
    owners = deque(model.named_modules())
    while owners:
        prefix, owner = owners.popleft()
        for attribute, value in plain_attributes(owner):
            path = f"{prefix}.{attribute}".lstrip(".")
            for item in contents(value):
                if id(item) in known:
                    continue
                known.add(id(item))
                yield Holding(item, owner, attribute, path, None if item is value else _container_name(value))
                if isinstance(item, nn.Module):
                    known.update(map(id, (*item.modules(), *item.parameters(), *item.buffers())))
                    owners.extend(item.named_modules(prefix=path))


def _container_name(value: Any) -> str:
    return "closure" if isinstance(value, types.FunctionType) else type(value).__name__


def state_of(module: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(tensor)]


def holders_by_storage(running: list[nn.Module]) -> dict[Facts, Holder]:
    """Who holds each storage that the running modules can reach. The first module is the model."""
    found: dict[Facts, Holder] = {}
    for module in running[::-1]:
        built = layers.construction_of(module)
        kind: HolderKind = "fresh" if built.in_forward else "registered"
        holder = Holder(kind, layers.path_of(module), None, sites.span_of(built.site))
        found.update((facts(tensor), holder) for tensor in state_of(module))
    for holding in holdings(running[0]) if running else ():
        if isinstance(holding.value, nn.Module):
            found.update((facts(tensor), holding.holder("module")) for tensor in state_of(holding.value))
        else:
            found.setdefault(facts(holding.value), holding.holder(holding.tensor_kind))
    return found
