"""A blank is a plain CPU tensor over a read-only anonymous mapping: it has a size, reads as zeros, costs no RAM."""

import multiprocessing.reduction
from typing import Any

import torch

from torchdoctor import system
from torchdoctor.worker import compat, patches
from torchdoctor.worker.tracing.storages import facts, ledger, storage_facts


class Unmappable(MemoryError):
    """Too large even for the address space."""

    def __init__(self, like: torch.Tensor) -> None:
        super().__init__("a tensor is too large to address")
        self.like = like


def _mapped(size: int) -> Any:
    with compat.functions_off(), compat.dispatch_off():
        return torch.frombuffer(system.map_zeros(max(size, 1)), dtype=torch.uint8).untyped_storage()


def blank_storage(size: int) -> Any:
    storage = _mapped(size)
    ledger.mark_blank(storage_facts(storage))
    return storage


def blank_like(meta: torch.Tensor) -> torch.Tensor:
    size = compat.storage_of(meta).nbytes()
    if not size:
        return torch.empty(meta.shape, dtype=meta.dtype)
    try:
        storage = blank_storage(size)
    except (OSError, OverflowError):
        raise Unmappable(meta) from None
    return torch.empty(0, dtype=meta.dtype).set_(storage, meta.storage_offset(), meta.shape, meta.stride())


def release(tensor: torch.Tensor) -> None:
    """Give up a tensor's data. Its storage stays the same object, and so keeps its views and its facts."""
    known = facts(tensor)
    if not known.blank and known.size:
        compat.swap_data(compat.storage_of(tensor), _mapped(known.size))
        ledger.mark_blank(known)


def resize(storage: Any, size: int) -> None:
    """A mapping cannot grow, and data can be swapped only with an empty storage or one of equal size."""
    with compat.functions_off(), compat.dispatch_off():
        compat.swap_data(storage, torch.UntypedStorage(0))
        if size:
            compat.swap_data(storage, _mapped(size))
    ledger.mark_blank(known := storage_facts(storage))
    ledger.resize(known, size)


def copy_by_size() -> None:
    """`deepcopy` would fill its copy, and a DataLoader's worker would copy a batch into shared memory."""
    pickler: Any = multiprocessing.reduction.ForkingPickler
    share = pickler._extra_reducers[torch.UntypedStorage]
    pickler.register(torch.UntypedStorage, lambda s: (blank_storage, (s.nbytes(),)) if _is_blank(s) else share(s))
    patches.around(torch.UntypedStorage, "clone")(
        lambda real, s: blank_storage(s.nbytes()) if _is_blank(s) else real(s)
    )


def _is_blank(storage: Any) -> bool:
    return storage_facts(storage).blank
