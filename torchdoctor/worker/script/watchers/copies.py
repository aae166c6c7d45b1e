"""Updates that miss the tensor which the loss is computed from, because one of the two is a copy."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.records.loop import IdleOptimizer
from torchdoctor.worker import compat
from torchdoctor.worker.script.loop import Backward, Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import Call, place_of
from torchdoctor.worker.tracing.storages import facts

STEPS = 3


class Copies(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._updated: dict[int, tuple[int, IdleOptimizer]] = {}  # by parameter, with the next node's number then
        self._stale: list[IdleOptimizer] = []
        self._waiting: set[int] = set()  # the storages of parameters whose gradients nothing has applied
        self._subtracted: Counter[tuple[sites.Site | None, int]] = Counter()

    def updated(self, update: Update) -> None:
        if update.step > STEPS:
            self._updated.clear()
        elif optimizer := update.optimizer:
            built, stepped = map(sites.span_of, (self.loop.updates.optimizers.get(optimizer), update.site))
            seen = IdleOptimizer(type(optimizer).__name__, "stale", update.step, built, stepped)
            self._updated.update(dict.fromkeys(map(id, update.parameters), (compat.next_node_number(), seen)))

    def backward_starting(self, backward: Backward) -> None:
        """`w = w.cuda()` saves nothing for backward, so its node outlives every step without an error."""
        for node in backward.nodes if self._updated else ():
            source = getattr(node.next_functions[0][0], "variable", None) if "ToCopy" in node.name() else None
            mark, seen = self._updated.get(id(source), (0, None))
            if seen and compat.node_number(node) < mark:
                self._stale.append(replace(seen, cause=place_of(self.loop.origins.origin_of(node))))
        is_by_hand = not self.loop.step and not self.loop.updates.optimizers
        parameters = (leaf for leaf in backward.leaves if is_by_hand and isinstance(leaf, nn.Parameter))
        self._waiting = {facts(parameter).number for parameter in parameters}

    def calling(self, call: Call) -> None:
        if self._waiting and call.name in ("sub", "__sub__") and call.origin.direct and not call.origin.in_forward:
            first = call.tensors()[0]
            is_tracked = torch.is_grad_enabled() and first.requires_grad  # part of a loss, or of an inner step
            if facts(first).number in self._waiting and not is_tracked:
                self._subtracted[call.origin.site, facts(first).number] += 1

    def conclusions(self) -> Iterator[Observation]:
        yield from self._stale[:1]
        for (site, _), count in self._subtracted.most_common(1):
            if count >= STEPS and not self.loop.step:
                yield IdleOptimizer("", "rebound", count, None, None, sites.span_of(site))
