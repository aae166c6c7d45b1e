"""What `check` finds in a model alone: layers that it does not own, and parameters that nothing has filled."""

import weakref
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.records.numerics import Uninitialised
from torchdoctor.worker import channel
from torchdoctor.worker.analyses.graphs import graph_of
from torchdoctor.worker.probes.ownership import Ownership
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.script.models import weight_of
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.tracing import holdings, layers, sites
from torchdoctor.worker.tracing.events import Call, Op
from torchdoctor.worker.tracing.storages import Facts, facts

CALLS = 2  # of each model: enough to tell a layer that is built once from one that is built every time
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}


class Belongings(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._ownership = Ownership()
        self._unfilled: weakref.WeakSet[Facts] = weakref.WeakSet()
        self._found: list[Observation] = []
        self._is_attached = False

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        """Filling new memory with NaN, as `check` does, would change a script that multiplies it by zero."""
        if op.info.name in _ALLOCATIONS:
            if op.origin and op.origin.direct and not op.origin.in_forward:
                self._unfilled.add(facts(outputs[0]))
        elif self._unfilled and op.info.name == "_to_copy" and facts(op.args[0]) in self._unfilled:
            self._unfilled.add(facts(outputs[0]))
        elif self._unfilled and op.info.written:
            self._unfilled.difference_update(map(facts, op.written()))

    def calling(self, call: Call) -> None:
        if call.name == "numpy":  # it may be filled from there
            self._unfilled.discard(facts(call.args[0]))

    def forward_starting(self, forward: Forward) -> None:
        if forward.use.calls <= CALLS and not self._is_attached:
            self._is_attached = True
            self.loop.attach(self._ownership)

    def forward_done(self, forward: Forward, output: Any) -> None:
        if forward.use.calls == 1 and self._unfilled:
            for name, parameter in forward.model.named_parameters():
                if not nn.parameter.is_lazy(parameter) and facts(parameter) in self._unfilled and parameter.numel():
                    self.loop.values_are_sound = False
                    channel.send(Uninitialised(weight_of(forward.model, name), parameter.numel(), parameter.numel()))
        if self._is_attached:
            self._is_attached = False
            self.loop.detach(self._ownership)
            self._survey()

    def backward_done(self, backward: Backward) -> None:
        if self.loop.backwards <= CALLS:
            self._survey()

    def updated(self, update: Update) -> None:
        if update.step <= CALLS:
            self._survey()

    def _survey(self) -> None:
        """Now and not at the end, when the models may be gone. A script may hand its optimizer the strays itself."""
        owned, models = self.loop.updates.owned(), self.loop.models.all()
        self._found = []
        for model in models:
            owned_elsewhere = {id(p) for other in models if other is not model for p in other.parameters()}
            cared_for = {held.path for held in holdings.holdings(model) if _learns(held.value, owned | owned_elsewhere)}
            self._found += [seen for seen in self._ownership.unregistered(model) if seen.holder.path not in cared_for]
        parts = (part for model in models for part in model.modules() if layers.construction_of(part).in_forward)
        adopted = {sites.span_of(layers.construction_of(part).site) for part in parts if _learns(part, owned)}
        self._found += [seen for seen in self._ownership.built_in_forward(CALLS) if seen.layer.built not in adopted]

    def conclusions(self) -> list[Observation]:
        return self._found


def _learns(value: nn.Module | torch.Tensor, owned: set[int]) -> bool:
    if isinstance(value, nn.Module):
        return any(id(parameter) in owned for parameter in value.parameters())
    leaves = (node.variable for node in graph_of([value], set()) if hasattr(node, "variable"))
    return any(id(leaf) in owned for leaf in (value, *leaves))
