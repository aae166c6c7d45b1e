"""Make `torch.empty` reproducible: fill it with NaN while a model is built, and see what is still NaN afterwards."""

from collections.abc import Iterator

import torch
from torch import nn

from torchdoctor.records.numerics import Uninitialised
from torchdoctor.worker.tracing import holdings, layers
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import Observer, unobserved

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}


class Unfilled(Observer):
    def __init__(self) -> None:
        self._any = False

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if op.info.name in _ALLOCATIONS and op.origin and op.origin.direct and _has_floats(outputs[0]):
            self._any = True
            with unobserved():
                outputs[0].fill_(torch.nan)

    def mend(self, model: nn.Module) -> Iterator[Uninitialised]:
        """Give what was left unfilled small values, so that the other probes can still find the other faults."""
        if not self._any:
            return
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        held = (holding.value for holding in holdings.holdings(model))
        for tensor in *holdings.state_of(model), *(t for value in held for t in _tensors_of(value)):
            with unobserved():
                if not _has_floats(tensor) or not (count := int((holes := tensor.isnan()).sum())):
                    continue
                tensor.data.copy_(torch.where(holes, torch.randn_like(tensor) / 20, tensor))
            if id(tensor) in names:
                yield Uninitialised(layers.weight(model, names[id(tensor)]), count, tensor.numel())


def _tensors_of(value: nn.Module | torch.Tensor) -> list[torch.Tensor]:
    return holdings.state_of(value) if isinstance(value, nn.Module) else [value]


def _has_floats(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.is_meta and tensor.element_size() > 1
    return is_plain and tensor.is_floating_point() and not facts(tensor).blank
