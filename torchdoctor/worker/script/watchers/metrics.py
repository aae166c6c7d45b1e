"""What the last validation computed, so that a number can be told for an error or an accuracy without its name."""

import math
import weakref
from typing import Any

import torch

from torchdoctor.records.common import Span
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.script.values import is_readable
from torchdoctor.worker.tracing.events import Call, is_loss
from torchdoctor.worker.tracing.sites import Site, span_of
from torchdoctor.worker.tracing.storages import Facts, facts
from torchdoctor.worker.tracing.tracer import unobserved

MAX_VALUES = 2000
CLOSE = 2e-3
_ERRORS = {"abs", "pow", "__pow__", "square"}
_MATCHES = {"eq", "__eq__"}


class Metrics(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.round = 0  # counts the validations
        self._step = -1
        self._size = 0  # of the batch that is being scored; 0 in training
        self._kinds: weakref.WeakKeyDictionary[Facts, str] = weakref.WeakKeyDictionary()
        self._values: dict[tuple[str, Site | None], list[tuple[float, int]]] = {}

    def forward_starting(self, forward: Forward) -> None:
        use, lead = forward.use, next(iter(forward.tensors()), None)
        is_scoring = not (use.training and use.with_grad) and not use.trains and lead is not None and lead.dim() > 0
        self._size = len(lead) if is_scoring and lead is not None and self.loop.step else 0
        if self._size and self._step != self.loop.step:
            self.round, self._step, self._values = self.round + 1, self.loop.step, {}

    def called(self, call: Call, result: Any) -> None:
        if (
            not self._size
            or not call.outermost
            or not isinstance(result, torch.Tensor)
            or not (given := call.tensors())
        ):
            return
        kind = self._kinds.get(facts(given[0]))
        if is_loss(call) or (call.name in _ERRORS and "sub" in getattr(facts(given[0]).origin, "name", "")):
            kind = "error"
        elif call.name in _MATCHES and len(given) > 1 and self.loop.uses.behind(given):
            kind = "accuracy"
        elif call.name not in ("float", "double", "to", "type", "cpu", "sum", "mean"):
            return
        if kind and result.numel() != 1:
            self._kinds[facts(result)] = kind
        elif (
            kind
            and is_readable(result)
            and len(values := self._values.setdefault((kind, call.origin.site), [])) < MAX_VALUES
        ):
            with unobserved():
                values.append((float(result), self._size))

    def kind_of(self, value: float) -> tuple[str, Span | None]:
        """If it is a mean or a sum of what one line computed, and of only one kind."""
        found = {
            kind: site for (kind, site), values in self._values.items() if value and _is_made_of(value, values, kind)
        }
        return next((kind, span_of(site)) for kind, site in found.items()) if len(found) == 1 else ("", None)


def _is_made_of(value: float, values: list[tuple[float, int]], kind: str) -> bool:
    total, samples = sum(each for each, _ in values), sum(size for _, size in values)
    means = [total / len(values), total / samples, sum(each * size for each, size in values) / samples]
    if kind == "accuracy":
        means += [100 * mean for mean in means]
    else:
        means += [change(mean) for mean in means if 0 < mean < 50 for change in (math.sqrt, math.exp)]
    return any(math.isclose(value, each, rel_tol=CLOSE) for each in (total, *means))
