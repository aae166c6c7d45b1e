"""A `.to()` whose result is dropped, and the line to blame when a batch or a whole model stays behind."""

import ast
from dataclasses import replace
from typing import Any

import torch

from torchdoctor.records.common import Observation
from torchdoctor.records.device import Holder, Mismatch
from torchdoctor.records.loop import DroppedMove
from torchdoctor.source import mentions
from torchdoctor.worker import channel, compat
from torchdoctor.worker.devices.machine import HOST
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.storages import facts, operand

_MOVES = {"to", "cuda", "cpu"}
_BATCHING = {"indexing", "index_select", "stack"}


class Moves(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._is_statement: dict[sites.Site, bool] = {}
        self._slices: set[tuple[int, ...]] = set()  # the shapes of those on the host, in the call that is running
        channel.amend(self._placed)

    def calling(self, call: Call) -> None:
        if call.outermost and not self.loop.forward:
            self._slices = _slices_on_host(call.tensors())

    def forward_starting(self, forward: Forward) -> None:
        self._slices = _slices_on_host(forward.tensors())

    def called(self, call: Call, result: Any) -> None:
        site = call.origin.site
        if call.name not in _MOVES or not (call.outermost and call.origin.direct and site):
            return
        tensor = call.args[0]
        if isinstance(result, torch.Tensor) and _device(result) != _device(tensor) and self._is_dropped(site):
            channel.send(DroppedMove(call.origin.describe(), operand(tensor), _device(result)))
            # A mismatch is traced to the oldest call behind its stray, which is now this one.
            facts(tensor).origin, facts(tensor).parent = call.origin, None

    def _is_dropped(self, site: sites.Site) -> bool:
        if site not in self._is_statement:
            self._is_statement[site] = isinstance(mentions.node_at(site.span), ast.Expr)
        return self._is_statement[site]

    def _placed(self, seen: Observation) -> Observation:
        """Where a data set was made is no help in finding the `.to()` that its batches lack."""
        if not isinstance(seen, Mismatch) or seen.stray.device != HOST:
            return seen
        forward = self.loop.forward
        if seen.holder:
            model = forward.model if forward and seen.holder.kind == "registered" else None
            with compat.functions_off():
                if model is None or any(facts(parameter).device != HOST for parameter in model.parameters()):
                    return seen
            built = sites.span_of(layers.birth(model).site)
            return replace(seen, holder=Holder("registered", layers.path_of(model), None, built))
        made, source = seen.stray.made, seen.source
        if source and source.layer and source.direct:
            return seen
        is_batch = made is None or not made.direct or made.name in _BATCHING or seen.stray.shape in self._slices
        if not is_batch and not (source and not source.direct):
            return seen
        if forward and forward.use.site:
            return replace(seen, handed_over=forward.use.site.span)
        in_optimizer = self.loop.updates.is_stepping
        return seen if in_optimizer else replace(seen, handed_over=seen.operation.at)


def _device(tensor: torch.Tensor) -> str:
    return facts(tensor).device if tensor.is_cpu else str(tensor.device)


def _slices_on_host(tensors: list[torch.Tensor]) -> set[tuple[int, ...]]:
    views = (t for t in tensors if compat.is_view(t) and facts(t).device == HOST and not t.is_nested)
    return {tuple(view.shape) for view in views if view.numel() * view.element_size() < facts(view).size}
