"""Follow each parameter's influence by value, which goes on where autograd stops, and so find where it stopped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchdoctor.records.gradient import CutKind
from torchdoctor.worker import compat
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.containers import tensors_in, tensors_within
from torchdoctor.worker.tracing.events import DIFFERENCES, Call, Op, Origin, is_loss
from torchdoctor.worker.tracing.sites import Site
from torchdoctor.worker.tracing.storages import facts, ledger, operand
from torchdoctor.worker.tracing.tracer import BACKWARDS, Observer, tracer

_BY_NAME: dict[str, CutKind] = {"data": "data", "detach": "detach", "detach_": "detach", "requires_grad_": "detach"}
_BY_NAME |= dict.fromkeys(("tensor", "new_tensor", "__deepcopy__"), "rewrap")
_ESCAPES: dict[str, CutKind] = {"numpy": "numpy", "__array__": "numpy"}
_ESCAPES |= dict.fromkeys(("item", "tolist", "__float__", "__int__"), "python")
_FLAT = {"round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "floor_divide", "__floordiv__"}
_OVERWRITES = {"copy_", "fill_", "zero_", "uniform_", "normal_"}
# Masks and indices are computed from weights all the time, so they are blamed only when nothing else is.
_LAST_RESORTS = {"flat": 1, "discrete": 2, "function": 3}


@dataclass
class Cut:
    kind: CutKind
    origin: Origin
    tensor: str
    bit: int
    weights: int = 0
    readers: int = 0  # the parameters that what was cut off then meets
    is_compared: bool = False  # with something that has a gradient, as a target is


class Flow(Observer):
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        for known in ledger.live():
            known.weights = known.cuts = known.aliased_cuts = 0
        self._bits: dict[int, int] = {}
        self._stores: dict[int, int] = {}
        self._cuts: dict[tuple[Site | None, str], Cut] = {}
        self._leaf_cuts = self._escaped = 0
        self._tracked_before: list[torch.Tensor] = []
        self._first_use: dict[int, Origin] = {}
        self._unrecorded: tuple[nn.Module, Origin] | None = None  # the outermost module running under `no_grad`
        self._used = self._written = self._picked = self._offered = self._starved = 0
        for parameter in parameters:
            self.follow(parameter)

    def follow(self, parameter: torch.Tensor) -> None:
        with compat.functions_off():
            known = facts(parameter)
        known.weights = self._stores[known.number] = self._bits.setdefault(id(parameter), 1 << len(self._bits))

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if compat.in_backward():
            return
        weights = cuts = 0
        for name, tensor in () if op.info.ignores_values else op.inputs:
            if name != "self" or op.info.name not in _OVERWRITES or compat.is_view(tensor):
                weights |= facts(tensor).weights
                cuts |= self._cuts_behind(tensor)
        for known in map(facts, outputs):
            if own := self._stores.get(known.number):
                self._written |= own
            else:
                known.weights, known.cuts = weights, cuts

    def calling(self, call: Call) -> None:
        if not call.outermost or call.function in BACKWARDS or call.name in ("grad", "grad="):
            return
        tensors = call.tensors()
        self._tracked_before = [tensor for tensor in tensors if tensor.requires_grad and facts(tensor).weights]
        for tensor in tensors:
            own = self._stores.get(facts(tensor).number, 0)
            if own & ~self._used:
                self._used |= own
                self._first_use[own] = call.origin
            if own and not all(map(torch.Tensor.numel, tensors)):
                self._starved |= own
            if own and call.name in ("__getitem__", "embedding", "embedding_bag", "index_select", "gather", "narrow"):
                self._picked |= own
        if self._cuts and (cuts := list(self._among(self.reach(tensors)[1]))):
            readers = sum({self._stores.get(facts(tensor).number, 0) for tensor in tensors})
            for cut in cuts:
                cut.readers |= readers
                cut.is_compared |= bool(self._tracked_before) and (call.name in DIFFERENCES or is_loss(call))
        if kind := _ESCAPES.get(call.name):
            self._escape(kind, call.origin, tensors[0])

    def called(self, call: Call, result: Any) -> None:
        if call.name == "requires_grad_" and result.requires_grad:  # a cut tensor becomes a leaf of its own
            self._leaf_cuts |= facts(result).aliased_cuts
        if not call.outermost or not self._tracked_before or compat.in_backward():
            return
        sources, self._tracked_before = self._tracked_before, []
        if call.name == "data=":
            sources = [source for source in sources if source is not call.args[0]]
            result = call.args[0].detach() if sources else None
        for tensor in tensors_in((result,)):
            if _BY_NAME.get(call.name) == "rewrap":  # `torch.tensor([a, b])` reads them beneath no operator
                facts(tensor).weights = self.reach(sources)[0]
            if facts(tensor).weights and (kind := _kind_of_cut(call, tensor)):
                origin = self._unrecorded[1] if kind == "no_grad" and self._unrecorded else call.origin
                cut = self._note(kind, origin, sources[0], facts(tensor).weights)
                if any(facts(source) is facts(tensor) for source in sources):
                    facts(tensor).aliased_cuts = cut.bit
                else:
                    facts(tensor).cuts |= cut.bit

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A whole network under `no_grad` is one cut, where it is called, and not one for each of its layers."""
        if self._unrecorded and not any(running is self._unrecorded[0] for running in tracer.running.modules):
            self._unrecorded = None  # it raised
        if not (self._unrecorded or torch.is_grad_enabled() or layers.is_builtin(module)):
            self._unrecorded = module, tracer.origin_here("forward")

    def left(self, module: nn.Module, output: Any) -> None:
        if self._unrecorded and self._unrecorded[0] is module:
            self._unrecorded = None
        results = list(tensors_within(output))
        if len(tracer.running.modules) == 1 or (len(results) > 1 and not layers.is_builtin(module)):
            self._offered |= self.reach(results)[0]

    def viewed(self, name: str, base: torch.Tensor) -> None:
        """`Variable(x)` reaches no function mode: all that shows is a `detach` beneath no call."""
        if name == "detach" and tracer.running.origin is None and base.grad_fn and not compat.in_backward():
            origin = tracer.origin_here("Variable", depth=3)
            if origin.direct and facts(base).weights:
                facts(base).aliased_cuts = self._note("rewrap", origin, base, facts(base).weights).bit
                self._leaf_cuts |= facts(base).aliased_cuts

    def _escape(self, kind: CutKind, origin: Origin, tensor: torch.Tensor) -> None:
        """Values that leave torch cannot be followed, so they are taken to come back."""
        known = facts(tensor)
        if not known.weights:
            return
        earlier = 0 if tensor.requires_grad else known.cuts | known.aliased_cuts
        for cut in self._among(earlier):
            if cut.kind in ("detach", "data") and cut.origin.site and origin.site:
                cut.kind = kind if cut.origin.site.line == origin.site.line else cut.kind
        self._escaped |= earlier or self._note(kind, origin, tensor, known.weights).bit

    def _note(self, kind: CutKind, origin: Origin, tensor: torch.Tensor, weights: int) -> Cut:
        key = origin.site, origin.name
        if key not in self._cuts:
            self._cuts[key] = Cut(kind, origin, str(operand(tensor)), 1 << len(self._cuts))
        self._cuts[key].weights |= weights
        return self._cuts[key]

    def _cuts_behind(self, tensor: torch.Tensor) -> int:
        """`.data` shares its storage with the tensor that it cuts: only the one without a graph has been cut."""
        known = facts(tensor)
        return known.cuts | (known.aliased_cuts & (self._leaf_cuts if tensor.requires_grad else -1))

    def _among(self, bits: int) -> Iterator[Cut]:
        return (cut for cut in self._cuts.values() if cut.bit & bits)

    def reach(self, results: Sequence[torch.Tensor]) -> tuple[int, int]:
        """The parameters that these depend on, and the cuts that they came through, as bits."""
        weights, cuts = 0, 0
        with compat.functions_off():
            for tensor in results:
                weights |= facts(tensor).weights
                cuts |= self._cuts_behind(tensor)
        return weights, cuts

    def blame(self, parameter: torch.Tensor, cuts: int) -> Cut | None:
        """The first of these cuts, or of the escapes, that the parameter's influence went through."""
        suspects = [cut for cut in self._among(cuts | self._escaped) if cut.weights & self.bit(parameter)]
        return min(suspects, key=lambda cut: (_LAST_RESORTS.get(cut.kind, 0), not cut.bit & cuts), default=None)

    def bit(self, parameter: torch.Tensor) -> int:
        return self._bits[id(parameter)]

    def first_use(self, parameter: torch.Tensor) -> Origin | None:
        return self._first_use.get(self.bit(parameter))

    def is_written(self, parameter: torch.Tensor) -> bool:
        """Something other than a gradient updates it, as with a moving average."""
        return bool(self._written & self.bit(parameter))

    def is_offered(self, parameter: torch.Tensor) -> bool:
        """It shapes what a model returns, or one of several things that a module does: a caller may ignore those."""
        return bool(self._offered & self.bit(parameter))

    def was_given_nothing(self, parameter: torch.Tensor) -> bool:
        """As an expert is, to which no token has been sent."""
        return bool(self._starved & self.bit(parameter))

    def is_picked_from(self, parameter: torch.Tensor) -> bool:
        """It is a table, of which one input reads only a part."""
        return bool(self._picked & self.bit(parameter))


def _kind_of_cut(call: Call, result: torch.Tensor) -> CutKind | None:
    if result.requires_grad:
        if call.name in _FLAT or (call.name == "div" and call.kwargs.get("rounding_mode")):
            return "flat"
        return "rewrap" if _BY_NAME.get(call.name) == "rewrap" and result.is_leaf else None
    if call.name in _BY_NAME:
        return _BY_NAME[call.name]
    if not torch.is_grad_enabled():
        return "function" if compat.in_custom_function() else "no_grad"
    return "discrete"
