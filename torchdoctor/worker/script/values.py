"""Read the script's tensors without disturbing them. Call these with torch functions off."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import unobserved

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_readable(tensor: torch.Tensor) -> bool:
    """Reading a sharded tensor, say, would start a collective that the other ranks never join."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(tensor)
    return is_plain and not (tensor.is_meta or tensor.is_nested or facts(tensor).blank)


def gradients_of(parameters: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and is_readable(gradient):
            yield gradient._values() if gradient.is_sparse else gradient


def has_gradient(parameter: torch.Tensor) -> bool:
    """One that is not all zeros. What cannot be read is taken to have values."""
    if parameter.grad is None:
        return False
    with unobserved():
        return all(bool(gradient.any()) for gradient in gradients_of([parameter]))


def checksum(parameters: Iterable[torch.Tensor]) -> list[int]:
    """Changes with the last bit of any value."""
    with unobserved():
        plain = (torch.view_as_real(p.data) if p.is_complex() else p.data for p in parameters if is_readable(p))
        return [int(values.view(_INTEGERS[values.element_size()]).sum()) for values in plain if not values.is_sparse]
