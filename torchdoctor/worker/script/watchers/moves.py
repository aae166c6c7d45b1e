"""A `.to()` whose result is dropped, and the line to blame when a batch or a whole model stays behind."""

import ast
import functools
from dataclasses import replace
from typing import Any

import torch

from torchdoctor.records.common import Observation, Operation, Span
from torchdoctor.records.device import Holder, Mismatch
from torchdoctor.records.loop import DroppedMove
from torchdoctor.source import reading
from torchdoctor.worker import channel, compat
from torchdoctor.worker.devices.machine import HOST
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.storages import facts, operand
from torchdoctor.worker.tracing.tracer import tracer

_MOVES = {"to", "cuda", "cpu"}
_UPDATES = ("_foreach", "_fused", "add", "mul", "lerp")  # a closure runs the model inside the step too
_CASTS = {"float", "long", "half", "double"}
_BLANKS = {"zeros", "ones", "eye", "full", "arange"}
_BATCHING = {"indexing", "index_select", "stack"}


class Moves(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._slices: set[tuple[int, ...]] = set()  # the shapes of those on the host, in the call that is running
        self._samples: tuple[int, ...] | None = None  # axis 0 of the latest input
        channel.amend(self._placed)

    def calling(self, call: Call) -> None:
        if call.outermost and not self.loop.forward:
            self._slices = _slices_on_host(call.tensors())

    def forward_starting(self, forward: Forward) -> None:
        given = forward.tensors()
        self._slices = _slices_on_host(given)
        self._samples = tuple(given[0].shape[:1]) if given and not given[0].is_nested else None

    def called(self, call: Call, result: Any) -> None:
        site = call.origin.site
        if call.name not in _MOVES or not (call.outermost and call.origin.direct and site):
            return
        tensor = call.args[0]
        has_moved = isinstance(result, torch.Tensor) and _device(result) != _device(tensor)
        if has_moved and _is_discarded(site.span):
            channel.send(DroppedMove(call.origin.describe(), operand(tensor), _device(result)))
            # A mismatch is traced to the oldest call behind its stray, which is now this one.
            facts(tensor).made, facts(tensor).parent = call.origin, None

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
            built = sites.span_of(layers.construction_of(model).site)
            return replace(seen, holder=Holder("registered", layers.path_of(model), None, built))
        optimizer = tracer.running.optimizer
        if optimizer and seen.operation.name.startswith(_UPDATES) and not forward:  # its state is older than the move
            built = sites.span_of(self.loop.updates.optimizers.get(optimizer))
            return replace(seen, source=Operation("optimizer", built))
        made, source = seen.stray.made, seen.source
        if source and source.layer and source.direct:
            return seen
        is_batch = made is None or not made.direct or made.name in _BATCHING or seen.stray.shape in self._slices
        is_data = seen.stray.shape[:1] == self._samples and made is not None and made.name not in _BLANKS
        if not (is_batch or is_data or (source and not source.direct)):
            return seen
        if forward and forward.use.site:
            return replace(seen, handed_over=forward.use.site.span)
        return replace(seen, handed_over=seen.operation.at)


@functools.cache
def _is_discarded(place: Span) -> bool:
    """Whether the call is a statement of its own, perhaps in a tuple or with a cast after it."""
    pending = [node.value for node in ast.walk(reading.tree_or_empty(place.file)) if isinstance(node, ast.Expr)]
    while pending:
        match pending.pop():
            case ast.Tuple(elts=parts):
                pending += parts
            case ast.Call(func=ast.Attribute(value=tensor, attr=name)) as call if name in _MOVES | _CASTS:
                if call.lineno == place.line and (not place.column or reading.span_of(place.file, call) == place):
                    return True
                pending.append(tensor)
    return False


def _device(tensor: torch.Tensor) -> str:
    return facts(tensor).device if tensor.is_cpu else str(tensor.device)


def _slices_on_host(tensors: list[torch.Tensor]) -> set[tuple[int, ...]]:
    views = (t for t in tensors if compat.is_view(t) and facts(t).device == HOST and not t.is_nested)
    return {tuple(view.shape) for view in views if view.numel() * view.element_size() < facts(view).size}
