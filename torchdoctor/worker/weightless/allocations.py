"""The largest tensors that a run asks for."""

import torch

from torchdoctor.records.common import Operand
from torchdoctor.records.memory import LargeTensor
from torchdoctor.records.units import MIB
from torchdoctor.worker.tracing.events import Op, Origin
from torchdoctor.worker.tracing.storages import dtype_name, facts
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
