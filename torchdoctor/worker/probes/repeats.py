"""Memory that climbs within one forward, by the same amount for each pass through a layer. It is no leak."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.records.memory import Repeats
from torchdoctor.worker.devices import violations
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject.capacity import thrifty
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.storages import ledger
from torchdoctor.worker.tracing.tracer import Observer, tracer

MIN_PASSES = 3


@probe(needs={Need.FULL_SIZE}, passes=1, feeds={"activation-growth"})
def repeats(subject: Subject) -> Iterator[Observation]:
    subject.model.train()
    with violations.collected(), thrifty(), tracer.watching(_Passes()) as passes:
        subject.forward(subject.given)
    yield from filter(None, [passes.steepest()])


class _Passes(Observer):
    def __init__(self) -> None:
        self._levels: dict[nn.Module, list[int]] = defaultdict(list)
        self._called_at: dict[nn.Module, sites.Site | None] = {}

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._levels[module].append(ledger.bytes)
        if module not in self._called_at:
            self._called_at[module] = sites.here()

    def steepest(self) -> Repeats | None:
        found = []
        for module, levels in self._levels.items():
            rises = [after - before for before, after in itertools.pairwise(levels)]
            # The first pass may keep an input or a cache that the others share.
            if len(levels) >= MIN_PASSES and len(set(rises[1:])) == 1 and rises[-1] > 0 and [*module.parameters()]:
                at = sites.span_of(self._called_at[module])
                found.append(
                    (not layers.is_builtin(module), Repeats(layers.path_of(module), at, len(levels), rises[-1]))
                )
        best = max(found, key=lambda pair: (pair[1].count * pair[1].bytes_each, pair[0]), default=None)
        return best[1] if best else None
