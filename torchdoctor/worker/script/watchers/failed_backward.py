"""Why backward failed: a tensor that was changed in place, or a graph that an earlier backward has freed."""

import ast
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from torchdoctor.records.common import Span
from torchdoctor.records.gradient import CarriedGraph
from torchdoctor.source import mentions
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses import graphs, growth
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.tracing import holdings, layers, sites
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.events import place_of

MAX_REMEMBERED = 10_000


class FailedBackward(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._mark = 0  # nodes below this number are older than the last backward
        self._first_forward: int | None = None
        self._last_backward: sites.Site | None = None
        self._last_step = 0  # in which that backward ran
        self._passed: OrderedDict[int, tuple[sites.Site | None, int]] = OrderedDict()  # as which call's argument
        self._attributes: dict[int, tuple[str, sites.Site | None]] = {}

    def forward_starting(self, forward: Forward) -> None:
        if self._first_forward is None:
            self._first_forward = compat.next_node_number()
        for position, value in enumerate((*forward.args, *forward.kwargs.values())):
            for tensor in tensors_within(value):
                if tensor.grad_fn is not None:
                    self._passed.setdefault(compat.node_number(tensor.grad_fn), (forward.use.site, position))
        while len(self._passed) > MAX_REMEMBERED:
            self._passed.popitem(last=False)

    def backward_done(self, backward: Backward) -> None:
        if backward.accumulates or not backward.keeps_graph:
            self._mark, self._last_backward, self._last_step = compat.next_node_number(), backward.site, self.loop.step
        if self.loop.backwards <= 2:  # a graph that a model keeps fails at the second
            variables = (variable for model in self.loop.models.all() for variable in growth.variables_of(model))
            for variable in (variable for variable in variables if variable.owner is not None):
                assigned = layers.construction_of(variable.owner).assigned.get(variable.name)
                for item in holdings.contents(variable.value):
                    if getattr(item, "grad_fn", None) is not None:
                        self._attributes[compat.node_number(item.grad_fn)] = variable.path, assigned

    def explains(self, error: BaseException) -> bool:
        backward = self.loop.failed_backward
        if backward and graphs.is_inplace_error(error):
            # With `retain_graph=True` an old graph survives, and fails on the weights that have changed since.
            broken = self.loop.origins.inplace_break(backward.roots)
            is_retained = backward.keeps_graph and backward.site == self._last_backward and self._joints(backward)
            channel.send(replace(self._carried(backward), freed=None) if is_retained else broken)
        elif backward and graphs.is_freed_graph_error(error):
            channel.send(self._carried(backward))
        else:
            return False
        return True

    def _joints(self, backward: Backward) -> list[tuple[Any, Any]]:
        """Where the graph passes from a node that is newer than the last backward to one that is older."""
        return [
            (node, older)
            for node in backward.nodes
            for older, _ in node.next_functions
            if older is not None and compat.node_number(older) < self._mark <= compat.node_number(node)
        ]

    def _carried(self, backward: Backward) -> CarriedGraph:
        struck, freed, joints = sites.span_of(backward.site), sites.span_of(self._last_backward), self._joints(backward)
        if not joints or (self._last_step == self.loop.step and backward.site != self._last_backward):
            return CarriedGraph(None, struck, None, freed=freed, shared=True)
        node, older = max(joints, key=lambda joint: self._is_named(joint[1]))
        number, origin_of = compat.node_number(older), self.loop.origins.origin_of
        made, used = place_of(origin_of(older)), place_of(origin_of(node))
        from_init = number < (self._first_forward or 0)
        if number in self._attributes:
            path, assigned = self._attributes[number]
            return CarriedGraph(path, sites.span_of(assigned) or made, used, from_init, freed)
        if number in self._passed and not from_init:
            site, position = self._passed[number]
            call = sites.span_of(site)
            return CarriedGraph(_argument(call, position), call, used, False, freed)
        return CarriedGraph(None, made if from_init else used, used if from_init else made, from_init, freed)

    def _is_named(self, node: Any) -> bool:
        return compat.node_number(node) in self._attributes or compat.node_number(node) in self._passed


def _argument(call: Span | None, position: int) -> str | None:
    node = mentions.node_at(call) if call else None
    node = node.value if isinstance(node, ast.Expr) else node
    given = [*node.args, *(keyword.value for keyword in node.keywords)] if isinstance(node, ast.Call) else []
    return ast.unparse(given[position]) if position < len(given) else None
