"""Each way in which the script calls a model, and what becomes of the results: that tells training from evaluation."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchdoctor.worker import compat
from torchdoctor.worker.script import scopes
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.events import DIFFERENCES, Call, Op, Origin, is_loss
from torchdoctor.worker.tracing.storages import Facts, facts
from torchdoctor.worker.tracing.tracer import Observer

_SCORES = {"argmax", "topk", "eq", "__eq__", "ne", "__ne__", "cross_entropy", "kl_div"}
_READS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__format__", "__repr__"}


@dataclass(eq=False)
class Use:
    """All the calls of one model from one place, in one mode."""

    bit: int
    model: weakref.ref[nn.Module]
    name: str
    site: sites.Site | None
    training: bool
    with_grad: bool
    calls: int = 0
    calls_this_step: int = 0
    steps: set[int] = field(default_factory=set)  # how many had been taken, each time that it ran
    trains: bool = False  # its results reach something that is differentiated
    scored: Origin | None = None  # they are compared with answers
    read: Origin | None = None  # they leave torch

    @property
    def only_picks(self) -> bool:
        """The best class or action is taken, and is not seen to meet an answer."""
        return self.scored is not None and self.scored.name in ("argmax", "max", "topk")


class Uses(Observer):
    """Follows results by value, so a target that is computed under `no_grad` still counts as part of training."""

    def __init__(self) -> None:
        self._by_key: dict[Any, Use] = {}
        self._carried: weakref.WeakKeyDictionary[Facts, int] = weakref.WeakKeyDictionary()

    def validated_at(self) -> set[int]:
        """The steps after which a model was evaluated."""
        checks = (use for use in self.all() if (use.scored or not use.training) and not use.trains)
        return {step for use in checks for step in use.steps}

    def all(self) -> list[Use]:
        return list(self._by_key.values())

    def of(self, model: nn.Module) -> Use:
        frames = scopes.user_frames()
        stack = tuple((frame.f_code, frame.f_lasti) for frame in frames)
        key = stack, type(model), layers.construction_of(model).site, model.training, torch.is_grad_enabled()
        if key not in self._by_key:
            # After `model.forward(x)` it is the layers that look like models.
            frame = next((frame for frame in frames if frame.f_code.co_name != "forward"), None)
            site = sites.site_of(frame) if frame else None
            self._by_key[key] = Use(1 << len(self._by_key), weakref.ref(model), layers.path_of(model), site, *key[3:])
        self._by_key[key].model = weakref.ref(model)
        return self._by_key[key]

    def returned(self, use: Use, inputs: Any, output: Any) -> None:
        bits = use.bit | self._bits(list(tensors_within(inputs)))
        for tensor in tensors_within(output):
            if not isinstance(tensor, nn.Parameter):
                self._carried[facts(tensor)] = bits

    def behind(self, tensors: list[torch.Tensor]) -> list[Use]:
        bits = self._bits(tensors)
        return [use for use in self._by_key.values() if use.bit & bits] if bits else []

    def _bits(self, tensors: list[torch.Tensor]) -> int:
        bits = 0
        for tensor in tensors:
            bits |= self._carried.get(facts(tensor), 0)
        return bits

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        is_between_models = op.origin and not compat.in_backward() and not op.info.is_foreach
        if is_between_models and not op.info.ignores_values and (bits := self._bits([t for _, t in op.inputs])):
            for tensor in outputs:
                self._carried[facts(tensor)] = bits

    def calling(self, call: Call) -> None:
        if not call.outermost:
            return
        if call.name in _READS:
            for use in self.behind(call.tensors()):
                use.read = use.read or call.origin
        elif self._is_scoring(call):
            for use in self.behind(call.tensors()):
                if use.scored is None or use.only_picks:
                    use.scored = call.origin

    def _is_scoring(self, call: Call) -> bool:
        if call.name in DIFFERENCES:  # a prediction less its target
            tensors = call.tensors()
            alike = len(tensors) == 2 and tensors[0].numel() == tensors[1].numel() > 1
            return alike and not all(self._bits([tensor]) for tensor in tensors)
        picks_class = call.name == "max" and isinstance(call.argument(1, "dim"), int)
        return picks_class or call.name in _SCORES or is_loss(call)
