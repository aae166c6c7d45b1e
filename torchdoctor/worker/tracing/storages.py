"""What is known of each storage, and the ledger of those alive.

Facts ride on the storage and not on the tensor, so views, `.data` and `param.data = ...` share them for free.
Call everything here with torch functions off.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchdoctor.records.common import Operand
from torchdoctor.records.inputs import DTYPES
from torchdoctor.worker import compat
from torchdoctor.worker.tracing.events import Origin, describe

_DTYPE_NAMES = {getattr(torch, long): short for short, long in DTYPES.items()}
_CPU, _META = torch.device("cpu"), torch.device("meta")
_numbers = itertools.count(1)


class Facts:
    """Each observer keeps its own fields here, which spares it a table of weak references."""

    number: int
    size = 0
    origin: Origin | None = None  # the last call that wrote it
    made: Origin | None = None  # the first
    filled: Origin | None = None  # the last that did more than move it
    device = "cpu"  # devices: the pretend device, or the real one
    counted = 0  # devices: what it adds to that device's memory
    pinned = False
    left_behind = False  # devices: a gradient whose owner has moved without it
    parent: "Facts | None" = None  # devices: the CPU tensor that this one was computed from
    generation = 0
    blank = False  # weightless: no data behind it
    weights = 0  # flow: a bit for each parameter that its values depend on
    cuts = 0  # flow: a bit for each cut that its values came through
    aliased_cuts = 0  # flow: the same, for cuts that share this storage with the tensor that they cut
    non_finite: Any = None  # finiteness: where its NaN or Inf came from
    widened: Origin | None = None  # widening: the call that brought float64 into its ancestry
    activation: tuple[str, Origin] | None = None  # activations: the softmax or sigmoid that it came out of


class Ledger:
    def __init__(self) -> None:
        self._live: dict[int, tuple[Facts, Any]] = {}
        self.bytes = 0
        self.real_bytes = 0  # less the blanks
        self.on_free: list[Callable[[Facts], None]] = []

    def enter(self, storage: Any) -> Facts:
        known = storage._torchdoctor = Facts()
        known.number = number = next(_numbers)
        self._live[number] = known, weakref.ref(storage, lambda _: self._free(number))
        if isinstance(storage, torch.UntypedStorage) and (device := compat.storage_device(storage)) != _META:
            self.resize(known, storage.nbytes())
            if compat.COLLECTOR_WIPES_STORAGES:
                compat.hide_from_collector(storage)
            if device != _CPU:
                known.device = str(device)
        return known

    def resize(self, known: Facts, size: int) -> None:
        if not known.blank:
            self.real_bytes += size - known.size
        self.bytes += size - known.size
        known.size = size

    def mark_blank(self, known: Facts) -> None:
        if not known.blank:
            known.blank = True
            self.real_bytes -= known.size

    def live(self) -> Iterator[Facts]:
        return (known for known, _ in list(self._live.values()))

    def _free(self, number: int) -> None:
        known = self._live.pop(number)[0]
        self.bytes -= known.size
        if not known.blank:
            self.real_bytes -= known.size
        for listener in self.on_free:
            listener(known)


ledger = Ledger()


def storage_facts(storage: Any) -> Facts:
    return getattr(storage, "_torchdoctor", None) or ledger.enter(storage)


def facts(tensor: torch.Tensor) -> Facts:
    storage = compat.storage_of(tensor)
    return getattr(storage, "_torchdoctor", None) or ledger.enter(storage)


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def operand(tensor: torch.Tensor, name: str = "") -> Operand:
    known = facts(tensor)
    shape = () if tensor.is_nested else tuple(tensor.shape)
    return Operand(name, dtype_name(tensor.dtype), shape, known.device, describe(known.origin))
