"""Tables that Python fills one number at a time, as many positional encodings are. Tracing each would take minutes."""

import math
from typing import Any

import torch

from torchdoctor.worker import compat
from torchdoctor.worker.tracing.storages import facts

SET_ITEM = compat.TensorBase.__setitem__


def set_quietly(table: Any, index: Any, value: Any) -> bool:
    """Do `table[index] = value` if no observer could learn anything from it, and say whether it was done."""
    is_number = isinstance(value, float) and math.isfinite(value)
    if not (is_number and type(index) is tuple and all(type(part) is int for part in index)):
        return False
    with compat.functions_off(), compat.dispatch_off():
        if type(table) is not torch.Tensor or table.requires_grad or table.layout != torch.strided or not table.is_cpu:
            return False
        fits = len(index) == table.dim() and all(0 <= i < n for i, n in zip(index, table.shape, strict=True))
        if fits and not facts(table).blank:
            table[index] = value
    return fits
