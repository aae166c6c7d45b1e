"""A running average of the weights that leaves out the buffers, or is the very weights that it averages."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.rules.broken_average import SharedAverage
from torchdoctor.rules.stale_buffers import StaleBuffers
from torchdoctor.worker import compat
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.uses import Use
from torchdoctor.worker.script.values import is_readable
from torchdoctor.worker.tracing.events import Op, place_of
from torchdoctor.worker.tracing.sites import Site, span_of
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import unobserved

MIN_UPDATES, LAST_STEP = 2, 12


class Averages(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._weights: set[int] = set()  # the storages that an optimizer updates
        self._scaled: dict[
            int, tuple[int, float]
        ] = {}  # since the last update: a storage, of which weight, by how much
        self._shared: dict[Site | None, set[int]] = defaultdict(set)
        self._stale: dict[Use, StaleBuffers | None] = {}

    def updated(self, update: Update) -> None:
        is_early = update.step <= LAST_STEP
        self._weights = (
            self._weights | {facts(p).number for p in update.parameters if is_readable(p)} if is_early else set()
        )
        self._scaled.clear()

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        name = op.info.name.strip("_").removeprefix("foreach_")
        if (
            name not in ("mul", "add", "lerp")
            or not self._weights
            or not op.origin
            or self.loop.clock.current != "rest"
        ):
            return
        first, second = (part[0] if isinstance(part, list) else part for part in op.args[:2])
        weight, share = self._share_of(first)
        if weight is None or (op.origin.site is None):
            return
        if name == "mul" and isinstance(second, float):
            self._scaled[facts(outputs[0] if outputs else first).number] = weight, share * second
        elif name != "mul" and isinstance(second, torch.Tensor) and self._share_of(second)[0] == weight:
            other = self._share_of(second)[1] if facts(second) is not facts(first) else 1
            # In place, the second has been scaled with the first, and is given its share afresh.
            totals = (share + each * op.argument("alpha", 1) for each in (other, other / (share or 1)))
            if name == "lerp" or (0 < share < 1 and any(math.isclose(total, 1) for total in totals)):
                self._shared[op.origin.site].add(self.loop.step)

    def _share_of(self, tensor: Any) -> tuple[int | None, float]:
        number = facts(tensor).number if isinstance(tensor, torch.Tensor) else None
        return self._scaled.get(number or 0, (number if number in self._weights else None, 1.0))

    def forward_starting(self, forward: Forward) -> None:
        if not forward.use.training and self.loop.step >= MIN_UPDATES and forward.use.calls_this_step == 1:
            self._stale[forward.use] = self._stale_buffers(forward)

    def _stale_buffers(self, forward: Forward) -> StaleBuffers | None:
        """Its weights follow those of a model whose statistics have moved, and its own are as they were made."""
        norms, owned = _norms(forward.model), self.loop.updates.owned()
        weights = [weight for weight in forward.model.parameters() if is_readable(weight)]
        if (
            not norms
            or not weights
            or any(id(weight) in owned for weight in weights)
            or not all(map(_is_untouched, norms))
        ):
            return None
        shapes = [weight.shape for weight in weights]
        others = (
            model for model in self.loop.models.all() if [weight.shape for weight in model.parameters()] == shapes
        )
        written = facts(weights[0]).filled
        is_averaged = written is not None and any(word in written.name for word in ("lerp", "add", "copy", "mul"))
        if is_averaged and any(not all(map(_is_untouched, _norms(model))) for model in others):
            return StaleBuffers(forward.use.name, place_of(written), span_of(forward.use.site), len(norms))
        return None

    def conclusions(self) -> Iterator[Observation]:
        yield from filter(None, self._stale.values())
        yield from (SharedAverage(span_of(site)) for site, steps in self._shared.items() if len(steps) >= MIN_UPDATES)


def _norms(model: nn.Module) -> list[Any]:
    return [part for part in model.modules() if isinstance(part, compat.BatchNorm) and part.running_mean is not None]


def _is_untouched(norm: Any) -> bool:
    with unobserved():
        return is_readable(norm.running_mean) and not norm.running_mean.any()
