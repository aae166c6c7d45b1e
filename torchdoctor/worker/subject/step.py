"""The training step. Every probe takes this one, and so does `memplan`."""

import contextlib
import random
from collections.abc import Callable
from typing import Any

import numpy.random  # here, or numpy would import it anew in every job
import torch
from torch import nn

from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.tracing.containers import tensors_within

Loss = Callable[[Any], torch.Tensor | None]  # of a model's output; None if there is nothing to differentiate


def reseed(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def has_drawn_since(seed: int) -> bool:
    """From Python's generator or NumPy's, since `reseed`."""
    is_fresh = numpy.random.random() == numpy.random.RandomState(seed).random()
    return random.getstate() != random.Random(seed).getstate() or not is_fresh


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad and not nn.parameter.is_lazy(p)}


def outputs_in(output: Any) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in tensors_within(output)}.values())


def random_projection(output: Any, draw: Callable[[torch.Tensor], torch.Tensor] = torch.randn_like) -> Any:
    """A loss for any model. A plain sum would cancel after a softmax or a normalisation."""
    terms = []
    for tensor in outputs_in(output):
        if tensor.requires_grad and tensor.numel():
            values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            values = values if values.layout == torch.strided else values.to_dense()
            terms.append((values * draw(values)).sum().float().cpu())
    return sum(terms[1:], terms[0]) if terms else None


def autocast_to(dtype: str | None) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(machine.kind, getattr(torch, dtype)) if dtype else contextlib.nullcontext()


class Step:
    """Forward and the loss, as it is made; then `backward`."""

    def __init__(self, model: nn.Module, inputs: Inputs, loss_of: Loss, autocast: str | None = None) -> None:
        self._model = model
        with autocast_to(autocast):
            output = inputs.call(model)
            self.outputs, self.loss = outputs_in(output), loss_of(output)

    def backward(self, keep_outputs: bool = True) -> "Step":
        if not keep_outputs:
            self.outputs = []
        if self.loss is not None and self.loss.requires_grad:
            self.loss.backward()
        return self

    def results(self) -> dict[str, torch.Tensor]:
        """The outputs and the gradients, by the names that a finding gives them."""
        several = len(self.outputs) > 1
        named = {f"output {n}" if several else "the output": tensor for n, tensor in enumerate(self.outputs, 1)}
        gradients = ((name, weight.grad) for name, weight in trainable(self._model).items())
        return named | {f"the gradient of `{name}`": gradient for name, gradient in gradients if gradient is not None}
