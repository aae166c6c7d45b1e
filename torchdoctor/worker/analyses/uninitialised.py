"""Parameters that are made with `torch.empty`, and never filled."""

import weakref
from collections.abc import Iterator

import torch
from torch import nn

from torchdoctor.records.numerics import Uninitialised
from torchdoctor.worker.tracing import holdings, layers
from torchdoctor.worker.tracing.events import Call, Op
from torchdoctor.worker.tracing.storages import Facts, facts
from torchdoctor.worker.tracing.tracer import Observer, unobserved

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}


class Unfilled(Observer):
    """With `poison`, new memory is filled with NaN, which shows every value that stays unfilled. A script's must be
    left as it is, so there any write counts for the whole tensor."""

    def __init__(self, poison: bool) -> None:
        self._poison, self._any = poison, False
        self._unwritten: weakref.WeakSet[Facts] = weakref.WeakSet()

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if op.info.name in _ALLOCATIONS:
            if op.origin and op.origin.direct and not op.origin.in_forward and _has_floats(outputs[0]):
                self._any = True
                self._unwritten.add(facts(outputs[0]))
                if self._poison:
                    with unobserved():
                        outputs[0].fill_(torch.nan)
        elif self._unwritten and op.info.written:
            self._unwritten.difference_update(map(facts, op.written()))
        elif self._unwritten and op.info.name in ("_to_copy", "clone") and facts(op.args[0]) in self._unwritten:
            self._unwritten.add(facts(outputs[0]))

    def calling(self, call: Call) -> None:
        if call.name in ("numpy", "__array__", "data_ptr", "__dlpack__"):  # it may be filled from there
            self._unwritten.discard(facts(call.args[0]))

    def mend(self, model: nn.Module) -> Iterator[Uninitialised]:
        """Give what was left unfilled small values, so that the other faults can still be found."""
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        held = [holding.value for holding in holdings.holdings(model)] if self._any and self._poison else []
        states = (holdings.state_of(part) if isinstance(part, nn.Module) else [part] for part in (model, *held))
        for tensor in (tensor for state in states for tensor in state) if self._any else ():
            with unobserved():
                is_unwritten = facts(tensor) in self._unwritten and id(tensor) in names
                if not _has_floats(tensor) or not (self._poison or is_unwritten):
                    continue
                holes = tensor.isnan() if self._poison else torch.ones_like(tensor, dtype=torch.bool)
                if count := int(holes.sum()):
                    noise = torch.randn(tensor.shape, generator=torch.default_generator.clone_state()).to(tensor)
                    tensor.data.copy_(torch.where(holes, noise / 20, tensor))
            if count and id(tensor) in names:
                yield Uninitialised(layers.weight(model, names[id(tensor)]), count, tensor.numel())


def _has_floats(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.is_meta and tensor.element_size() > 1
    return is_plain and tensor.is_floating_point() and not facts(tensor).blank
