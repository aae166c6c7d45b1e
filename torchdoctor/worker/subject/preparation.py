"""Give a model values that hide nothing."""

import torch
from torch import nn

from torchdoctor.worker import compat
from torchdoctor.worker.subject.step import trainable
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import unobserved

FAINT = 1e-3  # LayerScale starts at 1e-4 to 1e-6


def any_along(tensor: torch.Tensor, axis: int | None = None) -> torch.Tensor:
    """`any`, over all axes but this one. On floats, the two extremes are several times quicker. Call it unobserved."""
    values = torch.view_as_real(tensor).abs().amax(-1) if tensor.is_complex() else tensor
    others = [other for other in range(values.dim()) if other != axis]
    return (values.amax(others) != 0) | (values.amin(others) != 0) if values.numel() else torch.tensor(True)


def add_noise(parameter: torch.Tensor) -> None:
    with unobserved():
        parameter.data.normal_(std=0.1)
        torch.autograd.graph.increment_version(parameter)  # so that the change is undone later


def perturb(model: nn.Module, faint_too: bool = False) -> list[str]:
    """Add noise to all-zero parameters: a zeroed scale or head would otherwise hide all that lies before it."""

    def hides(parameter: torch.Tensor) -> bool:
        is_scale = faint_too and parameter.numel() == max(parameter.shape, default=1)
        return bool(parameter.abs().max() < FAINT) if is_scale else not any_along(parameter)

    with unobserved():
        floats = ((name, p) for name, p in trainable(model).items() if p.is_floating_point() and not facts(p).blank)
        zeroed = {name: parameter for name, parameter in floats if hides(parameter)}
    for parameter in zeroed.values():
        add_noise(parameter)
    return list(zeroed)


def for_predicting(subject: Subject) -> None:
    """In eval mode, after one batch: some layers initialise themselves from it, and batch norm gets real statistics,
    without which many networks ignore their input."""
    perturb(subject.model)
    subject.model.train()
    for module in subject.model.modules():
        if isinstance(module, compat.BatchNorm):
            module.momentum = 1.0
    subject.forward()
    subject.model.eval()
