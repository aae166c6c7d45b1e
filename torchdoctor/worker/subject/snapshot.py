"""Put a model back as it was, which is much quicker than building it again."""

import copy
from collections import OrderedDict, deque
from typing import Any

import torch
from torch import nn

from torchdoctor.records.units import MIB
from torchdoctor.worker import compat
from torchdoctor.worker.tracing import containers, holdings
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import unobserved

WORTH_COPYING = MIB // 4
_TABLES = {dict, OrderedDict, set}
_KINDS = dict, list, set, deque


class Snapshot:
    def __init__(self, model: nn.Module, largest_copied: float = WORTH_COPYING) -> None:
        self._tables: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[int, _Kept] = {}
        self._empty: list[Any] = []  # a module has a dozen tables of hooks
        pending = [model]
        with unobserved():
            while pending:
                self._keep(attributes := vars(pending.pop()))
                self._empty += [each for each in attributes.values() if type(each) in _TABLES and not each]
                filled = tuple(each for each in attributes.values() if type(each) not in _TABLES or each)
                for item in containers.walk(filled, holdings.is_users_object, newest=holdings.MAX_ITEMS):
                    if isinstance(item, torch.Tensor) and id(item) not in self._tensors:
                        self._tensors[id(item)] = _Kept(item, largest_copied)
                    elif self._keep(item) and isinstance(item, nn.Module):
                        pending.append(item)

    def _keep(self, item: Any) -> bool:
        """The contents of a container, or the attributes of an object. False if they are kept already."""
        is_object = not isinstance(item, _KINDS) and (isinstance(item, nn.Module) or holdings.is_users_object(item))
        table = getattr(item, "__dict__", None) if is_object else item
        if not isinstance(table, _KINDS) or id(table) in self._tables or len(table) > holdings.MAX_ITEMS:
            return False
        self._tables[id(table)] = table, dict(table) if isinstance(table, dict) else list(table)
        return True

    def restore(self) -> bool:
        """False if something could not be put back, so that only building it again will do."""
        for table in filter(None, self._empty):
            table.clear()
        for table, contents in self._tables.values():
            if (table or contents) and type(table).__module__ in ("builtins", "collections"):
                table.clear()
                (table.extend if isinstance(table, list | deque) else table.update)(contents)
        with unobserved():
            return all([kept.restore() for kept in self._tensors.values()])  # noqa: C419


class _Kept:
    def __init__(self, tensor: torch.Tensor, largest_copied: float) -> None:
        self._tensor, self._data, self._values = tensor, None, None
        if not nn.parameter.is_lazy(tensor) and not tensor.is_inference():
            self._data, self._mark, self._requires_grad = tensor.data, _mark(tensor), tensor.requires_grad
            self._hooks = copy.copy(compat.tensor_hooks(tensor))
            is_dense = tensor.layout == torch.strided and not tensor.is_meta and 0 not in tensor.stride()
            if is_dense and tensor.nbytes <= largest_copied and not facts(tensor).blank:
                self._values = tensor.clone()

    def restore(self) -> bool:
        tensor = self._tensor
        if self._data is None:
            return False
        if facts(tensor) is not facts(self._data):  # it has been moved, or given other data
            tensor.data = self._data
        # numpy and batch norm write without leaving a mark, but not into what is large.
        if self._values is not None and (tensor.nbytes <= WORTH_COPYING or _mark(tensor) != self._mark):
            self._data.copy_(self._values)
        if tensor.is_leaf:
            tensor.grad, tensor.requires_grad = None, self._requires_grad
        is_whole = self._values is not None or _mark(tensor) == self._mark
        return is_whole and compat.tensor_hooks(tensor) == self._hooks and tensor.is_leaf == self._mark[0]


def _mark(tensor: torch.Tensor) -> tuple[Any, ...]:
    known = facts(tensor)
    return tensor.is_leaf, known.blank, known.origin, compat.version(tensor)
