"""Tables that Python fills one number at a time, as many positional encodings are. Tracing each would take minutes."""

import math
import numbers
import sys
from collections import Counter
from typing import Any

import torch
from torch import nn

from torchdoctor.worker import compat
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.storages import facts

SEEN_FIRST = 64  # calls from one place
_GET, _SET = compat.TensorBase.__getitem__, compat.TensorBase.__setitem__
_ARITHMETIC = {"tensor", "item", "__float__", "sin", "cos", "exp", "sqrt", "log", "pow", "__pow__", "__rpow__"}
_ARITHMETIC |= {"add", "sub", "mul", "div", "neg", "__rsub__", "__rdiv__", "__rtruediv__", "add_", "mul_", "div_"}
_counts: Counter[Any] = Counter()
_in_a_constructor: dict[Any, bool] = {}


def is_routine(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call, outside any forward, only repeats what every observer has seen its line do many times."""
    is_indexing = function is _GET or function is _SET
    if not (is_indexing or getattr(function, "__name__", "") in _ARITHMETIC) or kwargs.keys() - {"dtype"}:
        return False
    frame = sites.user_frame(sys._getframe(3))
    place = frame and (frame.f_code, frame.f_lasti)
    _counts[place] += 1
    if _counts[place] <= SEEN_FIRST or compat.default_device():
        return False
    if place not in _in_a_constructor:
        _in_a_constructor[place] = _is_constructing(frame)
    with compat.functions_off():
        if not is_indexing:  # in a script's loop, single numbers are losses and scores, which are followed
            return _in_a_constructor[place] and all(map(_is_number, args))
        table, index, *values = args
        parts = index if type(index) is tuple else (index,)
        if not _is_plain(table) or not all(type(part) is int for part in parts) or not all(map(_is_number, values)):
            return False
        # The first write into each table is seen, which is how it is known to have been filled.
        return function is _GET or getattr(facts(table).origin, "name", "") == "__setitem__"


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    return bool(tensor.is_cpu and tensor.layout == torch.strided and not (facts(tensor).blank or facts(tensor).weights))


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return _is_plain(value) and value.numel() == 1 and facts(value).device == "cpu" and not facts(value).non_finite
    return isinstance(value, int) or (isinstance(value, numbers.Real) and math.isfinite(value))


def _is_constructing(frame: Any) -> bool:
    while frame and not (frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module)):
        frame = frame.f_back
    return frame is not None
