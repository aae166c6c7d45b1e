"""How much this machine is asked to hold. Past that, tensors get a size and no values."""

import contextlib
from collections.abc import Iterable, Iterator

import psutil
import torch
from torch import nn

from torchdoctor.records.units import GIB, MIB
from torchdoctor.worker import compat
from torchdoctor.worker.tracing import holdings
from torchdoctor.worker.tracing.storages import facts, ledger
from torchdoctor.worker.weightless.kernel import weightless

FIRST_ALLOWANCE = 128 * MIB  # enough for most models, and quick to fill for one that turns out to be huge
TRIAL_BYTES = 256 * MIB


def weights_limit() -> int:
    """The largest model that is probed with values. Several jobs hold it at once, each with its gradients."""
    return min(2 * GIB, int(psutil.virtual_memory().total) // 12)


def working_limit() -> int:
    return min(6 * GIB, int(psutil.virtual_memory().total) // 4)


def has_values(tensors: Iterable[torch.Tensor]) -> bool:
    with compat.functions_off():
        return not weightless.blanks_made or not any(facts(tensor).blank for tensor in tensors)


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in holdings.state_of(model))


@contextlib.contextmanager
def thrifty(room: int = TRIAL_BYTES) -> Iterator[None]:
    """For a pass that may turn out to be huge, and of which only the shapes are needed."""
    allowance = weightless.allowance
    weightless.allowance = min(allowance, ledger.real_bytes + room)
    try:
        yield
    finally:
        weightless.allowance = allowance
