"""The changes that `memplan` makes in a model, whether the default loop or the user's script then trains it."""

import torch
from torch import nn

from torchdoctor.records.scenario import Scenario
from torchdoctor.worker.memory.transforms import checkpointing


def apply(model: nn.Module, scenario: Scenario) -> str | None:
    """Those that come before it is moved or spread over cards. Gives the code that `--checkpointing` stands for."""
    if scenario.dtype:
        model.to(getattr(torch, scenario.dtype))
    return checkpointing.apply_checkpointing(model) if scenario.checkpointing else None
