"""How much arithmetic a forward pass is, counted and not timed, so that every machine makes the same choices."""

from typing import Any

import torch
from torch import nn

from torchdoctor.records.units import MIB
from torchdoctor.worker.loading.subject import weight_bytes
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.tracer import Observer

# About where five real steps cost more than the imports that tensors without data need.
HEAVY_PRODUCTS, HEAVY_BYTES = 10**9, 64 * MIB


class Effort(Observer):
    def __init__(self) -> None:
        self._products = self._bytes = 0

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        self._bytes += sum(tensor.numel() * tensor.element_size() for tensor in outputs[:1])
        factor: Any = op.inputs[-1][1] if op.inputs else None
        if op.info.name in ("mm", "addmm", "bmm", "baddbmm"):
            self._products += outputs[0].numel() * factor.shape[-2]
        elif op.info.name == "convolution":
            self._products += outputs[0].numel() * op.args[1].shape[1:].numel()

    def is_heavy(self, model: nn.Module) -> bool:
        return self._products > HEAVY_PRODUCTS or self._bytes + weight_bytes(model) > HEAVY_BYTES
