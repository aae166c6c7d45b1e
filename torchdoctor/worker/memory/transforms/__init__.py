"""The changes that `memplan` makes in a model, whether the default loop or the user's script then trains it."""

from collections.abc import Callable

import torch
from torch import nn

from torchdoctor.records.allocations import Assumption
from torchdoctor.records.scenario import Scenario
from torchdoctor.worker.memory.transforms import adapters, checkpointing
from torchdoctor.worker.weightless.cuda.quantised import Packed


def apply(model: nn.Module, scenario: Scenario, assume: Callable[[Assumption], None]) -> str | None:
    """Those that come before it is moved or spread over cards. Gives the code that `--checkpointing` stands for."""
    if scenario.dtype:
        model.to(dtype := getattr(torch, scenario.dtype))
        for layer in (layer for layer in model.modules() if isinstance(layer, Packed)):
            layer.compute = dtype
    if scenario.quantize:
        assume(adapters.quantise(model, scenario))
    if scenario.lora:
        assume(adapters.adapt(model, scenario))
    return checkpointing.apply_checkpointing(model) if scenario.checkpointing else None
