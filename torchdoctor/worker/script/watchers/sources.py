"""Where each tensor's values were made, seen through the copies, moves and batching on their way to a model."""

import weakref
from typing import Any, NamedTuple

import torch

from torchdoctor.worker import compat
from torchdoctor.worker.script.loop import Loop, Watcher
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.events import Op, Origin
from torchdoctor.worker.tracing.storages import Facts, facts

_COPIES = {"_to_copy", "clone"}
_GATHERS = {"stack", "cat", "index", "index_select"}


class Source(NamedTuple):
    origin: Origin | None
    shape: tuple[int, ...]
    gathered: str | None  # what lined its samples up along axis 0
    assembled: Origin | None  # what made each sample, or joined its columns


class Sources(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._sources: weakref.WeakKeyDictionary[Facts, Source] = weakref.WeakKeyDictionary()

    def of(self, tensor: torch.Tensor) -> Source | None:
        return self._sources.get(facts(tensor))

    def collated(self, batch: Any) -> None:
        for tensor in tensors_within(batch):
            if not tensor.is_nested:
                earlier = self.of(tensor) or Source(None, (), None, None)
                self._sources[facts(tensor)] = earlier._replace(shape=tuple(tensor.shape), gathered="a DataLoader")

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        name = op.info.name
        if (name not in _COPIES and name not in _GATHERS) or not op.origin or op.origin.in_forward:
            return
        if compat.in_backward() or not op.inputs or op.inputs[0][1].requires_grad or outputs[0].is_nested:
            return
        first, shape = op.inputs[0][1], tuple(outputs[0].shape)
        earlier = self.of(first)
        gathered = f"line {op.origin.site.line}" if op.origin.site and _gathers_samples(op) else None
        if name in _COPIES and earlier and earlier.shape == shape and first.is_contiguous():
            gathered = earlier.gathered
        origin = earlier.origin if earlier else facts(first).origin
        joins_columns = name in ("cat", "stack") and op.argument("dim", 0) != 0
        assembled = op.origin if joins_columns else earlier.assembled if earlier else facts(first).filled
        self._sources[facts(outputs[0])] = Source(origin or op.origin, shape, gathered, assembled)


def _gathers_samples(op: Op) -> bool:
    """`stack` does not count, as it joins time steps just as often."""
    if op.info.name == "index":
        return len(op.args[1]) == 1 and op.args[1][0].dim() == 1
    return op.info.name in ("cat", "index_select") and op.argument("dim", 0) == 0
