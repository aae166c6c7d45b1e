"""What the probes share: a loss for any model, and a model whose starting values hide nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from torchdoctor.worker import compat
from torchdoctor.worker.subject.subject import Subject, has_values
from torchdoctor.worker.tracing import holdings
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import unobserved


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad and not nn.parameter.is_lazy(p)}


def outputs_in(output: Any) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in tensors_within(output)}.values())


def kept_results(model: nn.Module, since: int) -> list[torch.Tensor]:
    """What this forward left on its modules, such as an auxiliary loss that the training loop would add."""
    with compat.functions_off():
        kept = (holding.value for holding in holdings.holdings(model) if isinstance(holding.value, torch.Tensor))
        return [t for t in kept if t.grad_fn and compat.node_number(t.grad_fn) >= since]


def loss_of(outputs: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """A random projection of every output: a plain sum would cancel after a softmax or a normalisation."""
    total = None
    for output in outputs:
        if output.requires_grad and output.numel():
            values = torch.view_as_real(output) if output.is_complex() else output
            values = values if values.layout == torch.strided else values.to_dense()
            term = (values * torch.randn_like(values)).sum().float().cpu()
            total = term if total is None else total + term
    return total


def any_along(tensor: torch.Tensor, axis: int | None = None) -> torch.Tensor:
    """`any`, over all axes but this one. On floats, the two extremes are several times quicker. Call it unobserved."""
    values = torch.view_as_real(tensor).abs().amax(-1) if tensor.is_complex() else tensor
    others = [other for other in range(values.dim()) if other != axis]
    return (values.amax(others) != 0) | (values.amin(others) != 0) if values.numel() else torch.tensor(True)


def add_noise(parameter: torch.Tensor) -> None:
    parameter.data.normal_(std=0.1)
    torch.autograd.graph.increment_version(parameter)  # so that the change is undone later


def perturb(model: nn.Module) -> list[str]:
    """Add noise to all-zero parameters: a zeroed scale or head would otherwise hide all that lies before it."""
    zeroed = []
    with unobserved():
        for name, parameter in trainable(model).items():
            if parameter.is_floating_point() and not facts(parameter).blank and not any_along(parameter):
                add_noise(parameter)
                zeroed.append(name)
    return zeroed


def settle_statistics(subject: Subject) -> None:
    """Give batch norm real statistics, without which many networks ignore their input in eval mode."""
    norms = [module for module in subject.model.modules() if isinstance(module, compat.BatchNorm)]
    if norms and has_values(holdings.state_of(subject.model)):
        for norm in norms:
            norm.momentum = 1.0
        subject.model.train()
        subject.forward()
