"""The most that tensors hold at once, and the largest of them."""

import torch

from torchdoctor.records.common import Operand
from torchdoctor.records.memory import LargeTensor, StepPeak
from torchdoctor.records.units import MIB
from torchdoctor.worker.tracing.events import Op, Origin, describe
from torchdoctor.worker.tracing.storages import Facts, dtype_name, facts, ledger
from torchdoctor.worker.tracing.tracer import Observer

WORTH_NAMING = MIB


class LargestTensors(Observer):
    """The first tensor of the greatest size, among those made outside forward and among those made inside."""

    def __init__(self) -> None:
        self._largest: dict[bool, LargeTensor] = {}

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if op.origin and op.origin.site and not op.info.written:
            for tensor in outputs:
                self.note(tensor, facts(tensor).size, op.origin)

    def note(self, tensor: torch.Tensor, size: int, origin: Origin) -> None:
        is_weight = not origin.in_forward
        if size > (self._largest[is_weight].size if is_weight in self._largest else WORTH_NAMING):
            described = Operand("", dtype_name(tensor.dtype), tuple(tensor.shape))
            self._largest[is_weight] = LargeTensor(described, size, origin.describe(), is_weight)

    def seen(self) -> list[LargeTensor]:
        return list(self._largest.values())


class Peak(Observer):
    """Counts the given tensors, and all that is made from now on, so the file's own data set is left out."""

    def __init__(self, resident: list[torch.Tensor]) -> None:
        self._counted = {known.number: known.size for known in map(facts, resident)}
        self._now = self._most = sum(self._counted.values())
        self._reached: Origin | None = None
        ledger.on_free.append(self._freed)

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        for known in map(facts, outputs):
            self._now += known.size - self._counted.get(known.number, 0)
            self._counted[known.number] = known.size
        if self._now > self._most:
            self._most = self._now
            self._reached = op.origin if op.origin and op.origin.site else self._reached

    def _freed(self, known: Facts) -> None:
        self._now -= self._counted.pop(known.number, 0)

    def seen(self) -> StepPeak:
        return StepPeak(self._most, describe(self._reached))
