"""How much arithmetic a forward pass is, counted and not timed, so that every machine makes the same choices."""

from dataclasses import replace
from typing import Any

import torch

from torchdoctor.records.job import Recipe
from torchdoctor.records.units import MIB
from torchdoctor.worker.loading.subject import Subject, weight_bytes, working_limit
from torchdoctor.worker.loading.trial import thrifty
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.tracer import Observer, tracer

# About where five real steps cost more than the imports that tensors without data need.
HEAVY_PRODUCTS, HEAVY_BYTES = 10**9, 64 * MIB
MAX_PRODUCTS = 10**11  # the probes make some 35 passes, which past this would take minutes


class _Effort(Observer):
    def __init__(self) -> None:
        self.products = self.bytes = 0

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        self.bytes += sum(tensor.numel() * tensor.element_size() for tensor in outputs[:1])
        factor: Any = op.inputs[-1][1] if op.inputs else None
        if op.info.name in ("mm", "addmm", "bmm", "baddbmm"):
            self.products += outputs[0].numel() * factor.shape[-2]
        elif op.info.name == "convolution":
            self.products += outputs[0].numel() * op.args[1].shape[1:].numel()


def assess(subject: Subject) -> Recipe:
    """The subject's recipe, knowing whether it is heavy, and whether it can be probed with values at all."""
    with thrifty(), tracer.watching(_Effort()) as effort:
        subject.forward()
    size = effort.bytes + weight_bytes(subject.model)
    fits = subject.recipe.fits and effort.products <= MAX_PRODUCTS and effort.bytes <= working_limit()
    return replace(subject.recipe, fits=fits, heavy=effort.products > HEAVY_PRODUCTS or size > HEAVY_BYTES)
