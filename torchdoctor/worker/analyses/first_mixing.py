"""Find the call where samples first meet, by comparing every intermediate result between runs."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchdoctor.worker import compat
from torchdoctor.worker.analyses import independence
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.events import Call, Op, Origin
from torchdoctor.worker.tracing.storages import Facts, facts
from torchdoctor.worker.tracing.tracer import Observer, tracer, unobserved

Suspect = tuple[int, Origin]


class _Results(Observer):
    """Hands each floating result of the model's own calls to `visit`, numbered in order."""

    def __init__(self, visit: Callable[[int, Origin, torch.Tensor], bool]) -> None:
        self._visit, self._count, self.appended = visit, 0, False
        self.tainted: weakref.WeakKeyDictionary[Facts, Suspect] = weakref.WeakKeyDictionary()

    def called(self, call: Call, result: Any) -> None:
        for tensor in tensors_in((result,)) if call.outermost and call.origin.in_forward else ():
            if tensor.is_floating_point() and tensor.numel() and tensor.layout == torch.strided:
                self._count += 1
                if facts(tensor) not in self.tainted and self._visit(self._count, call.origin, tensor):
                    self.tainted[facts(tensor)] = self._count, call.origin

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        suspects = [self.tainted[known] for _, tensor in op.inputs if (known := facts(tensor)) in self.tainted]
        self.appended |= op.info.name == "cat" and 0 < len(suspects) < len(op.inputs)
        for tensor in outputs if suspects else ():
            self.tainted[facts(tensor)] = min(suspects, key=lambda suspect: suspect[0])


def find(model: independence.Model, inputs: Inputs, axis: int) -> tuple[Origin | None, bool]:
    """The first such call that the output depends on, and whether its result is joined on to unmixed features."""
    count = inputs.lead.shape[axis]
    base: dict[int, torch.Tensor] = {}
    moved_by_last: dict[int, torch.Tensor] = {}

    def keep(number: int, _: Origin, tensor: torch.Tensor) -> bool:
        with unobserved():
            base[number] = tensor.clone()
        return False

    def moved(number: int, tensor: torch.Tensor) -> torch.Tensor | None:
        return (
            independence.moved(base[number], tensor) if number in base and base[number].shape == tensor.shape else None
        )

    def compare(number: int, _: Origin, tensor: torch.Tensor) -> bool:
        if (mask := moved(number, tensor)) is not None:
            moved_by_last[number] = mask
        return False

    def mixes(number: int, origin: Origin, tensor: torch.Tensor) -> bool:
        if (mask := moved(number, tensor)) is None or number not in moved_by_last:
            return False
        with unobserved():
            if (mask & moved_by_last[number]).any():
                return True
            layouts = independence.samples_touched(mask, count)
            return bool(layouts) and all(touched[1:].any() for touched in layouts)

    first, last = (independence.with_sample_replaced(inputs, axis, sample) for sample in (0, count - 1))
    for visit, given in (keep, inputs), (compare, last), (mixes, first):
        with tracer.watching(_Results(visit)) as results:
            outputs = independence.outputs_for(model, given)
    with compat.functions_off():
        suspects = [results.tainted[known] for known in map(facts, outputs) if known in results.tainted]
    origin = min(suspects, key=lambda suspect: suspect[0])[1] if suspects else None
    return origin, results.appended
