"""Remember where float64 entered each tensor's ancestry: the error comes many operations later."""

import torch

from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import Observer


class Float64Origins(Observer):
    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        for tensor in outputs:
            if tensor.dtype is torch.float64:
                earlier = (facts(given).widened for _, given in op.inputs if given.dtype is torch.float64)
                facts(tensor).widened = next(filter(None, earlier), op.origin)
