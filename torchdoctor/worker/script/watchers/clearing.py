"""Gradients that a step has applied, and that are still there for the next. Accumulation applies them only once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchdoctor.records.common import Observation
from torchdoctor.records.loop import Uncleared
from torchdoctor.worker.script.loop import Backward, Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.values import has_gradient
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import Origin
from torchdoctor.worker.tracing.storages import facts

MIN_STALE_STEPS = 2


@dataclass
class _Applied:
    """One parameter's gradient, since the step that used it."""

    writer: Origin | None
    added_to: sites.Site | None = None
    is_added_to: bool = False


class Clearing(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._applied: dict[int, _Applied] = {}
        self._found: dict[sites.Site | None, Uncleared] = {}

    def backward_starting(self, backward: Backward) -> None:
        for leaf in backward.leaves if backward.accumulates else ():
            if applied := self._applied.get(id(leaf)):
                # A gradient that the script has scaled or replaced is one that it manages itself.
                if not has_gradient(leaf) or not (applied.is_added_to or facts(leaf.grad).origin is applied.writer):
                    del self._applied[id(leaf)]
                else:
                    applied.added_to, applied.is_added_to = backward.site, True

    def updated(self, update: Update) -> None:
        states = ((parameter, self._applied.pop(id(parameter), None)) for parameter in update.parameters)
        stale = [(p, applied) for p, applied in states if applied and applied.is_added_to and has_gradient(p)]
        if stale and self.loop.values_are_sound:
            site = stale[0][1].added_to
            if (seen := self._found.get(site)) is None:
                weights, places = (
                    self.loop.models.weights([p for p, _ in stale]),
                    map(sites.span_of, (site, update.site)),
                )
                seen = Uncleared(weights, next(places), next(places), 0, 0, by_hand=update.optimizer is None)
            self._found[site] = replace(seen, stale_steps=seen.stale_steps + 1, steps=update.step)
        for parameter in update.parameters:
            if parameter.grad is not None:
                self._applied[id(parameter)] = _Applied(facts(parameter.grad).origin)

    def skipped(self, update: Update, scale: float) -> None:
        self.updated(update)

    def conclusions(self) -> Iterator[Observation]:
        return (seen for seen in self._found.values() if seen.stale_steps >= MIN_STALE_STEPS)
