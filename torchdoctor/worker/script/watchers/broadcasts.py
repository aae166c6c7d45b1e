"""A column of N meets a row of N, and all N × N pairs are averaged as if they were N."""

import weakref
from dataclasses import replace
from typing import Any

import torch

from torchdoctor.records.loop import Broadcast
from torchdoctor.worker import channel, compat
from torchdoctor.worker.script.loop import Loop, Watcher
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import Call, Op, is_loss
from torchdoctor.worker.tracing.storages import Facts, facts, operand

NEARBY_LINES = 2
_PAIRWISE_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "soft_margin_loss"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "eq", "ne", "subtract", "multiply", "min", "max", "minimum"}
_ADDS_AXIS = {"unsqueeze", "__getitem__", "view", "reshape", "t", "T"}
_PASSES_ON = {"_to_copy", "sum", "mean"}
_TOTALS = {"mean", "sum", "nanmean", "nansum", "norm", "linalg_norm"}


class Broadcasts(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._suspects: weakref.WeakKeyDictionary[Facts, Broadcast] = weakref.WeakKeyDictionary()
        self._columns: weakref.WeakKeyDictionary[Facts, sites.Site] = weakref.WeakKeyDictionary()

    def calling(self, call: Call) -> None:
        if not call.outermost or not (is_loss(call) or (call.name in _TOTALS and self._suspects)):
            return
        tensors = call.tensors()
        suspect = next(filter(None, (self._suspects.get(facts(tensor)) for tensor in tensors)), None)
        if suspect and (is_loss(call) or call.argument(1, "dim", call.kwargs.get("axis")) is None):
            channel.send(replace(suspect, reduced=call.origin.describe()))
        elif call.name in _PAIRWISE_LOSSES and len(tensors) > 1 and call.kwargs.get("reduction") != "none":
            shape = _joint_shape(tensors[0], tensors[1])
            if shape:
                channel.send(Broadcast(call.origin.describe(), (operand(tensors[0]), operand(tensors[1])), shape))

    def called(self, call: Call, result: Any) -> None:
        if not call.outermost or not isinstance(result, torch.Tensor) or result.is_nested or result.dim() < 2:
            return
        if call.name in _ADDS_AXIS and result.shape[-1] == 1 and call.origin.site:
            self._columns[facts(result)] = call.origin.site
        elif result.shape[-1] == result.shape[-2] > 1 and _is_elementwise(call):
            tensors = call.tensors()
            if len(tensors) == 2 and self._is_slip(tensors, call):
                operands = operand(tensors[0]), operand(tensors[1])
                self._suspects[facts(result)] = Broadcast(call.origin.describe(), operands, tuple(result.shape))

    def _is_slip(self, tensors: list[torch.Tensor], call: Call) -> bool:
        row, column = sorted(tensors, key=torch.Tensor.dim)
        if column.shape != (*row.shape, 1) or facts(row) is facts(column) or not _joint_shape(row, column):
            return False
        if not (row.requires_grad or column.requires_grad or self.loop.uses.behind([row, column])):
            return False
        # An axis that was added just now asks for every pair.
        made, here = self._columns.get(facts(column)), call.origin.site
        is_asked_for = made and here and made.code is here.code and 0 <= here.line - made.line <= NEARBY_LINES
        is_error = "sub" in call.name and row.requires_grad != column.requires_grad  # a prediction less its target
        return is_error or not is_asked_for

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if not self._suspects or compat.in_backward() or not (op.info.is_pointwise or op.info.name in _PASSES_ON):
            return
        if suspect := next(filter(None, (self._suspects.get(facts(tensor)) for _, tensor in op.inputs)), None):
            for tensor in outputs:
                self._suspects[facts(tensor)] = suspect


def _is_elementwise(call: Call) -> bool:
    bare = call.name.strip("_")
    return bare in _ARITHMETIC or bare.removeprefix("r") in _ARITHMETIC or call.name in _PAIRWISE_LOSSES


def _joint_shape(first: torch.Tensor, second: torch.Tensor) -> tuple[int, ...] | None:
    """What the two broadcast to, if each has to be stretched for it."""
    rank = max(first.dim(), second.dim())
    pairs = list(zip(*((1,) * (rank - t.dim()) + tuple(t.shape) for t in (first, second)), strict=True))
    fits = all(a == b or 1 in (a, b) for a, b in pairs)
    stretches_both = any(a < b for a, b in pairs) and any(a > b for a, b in pairs)
    return tuple(map(max, pairs)) if fits and stretches_both else None
