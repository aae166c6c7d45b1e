"""A subject taken from a running script: the real model, batch, loss and optimizers.

All that is kept here is copied unobserved, so it counts for nothing in the script's memory.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchdoctor.records.job import Options, Recipe
from torchdoctor.worker import channel
from torchdoctor.worker.devices.machine import HOST, machine
from torchdoctor.worker.subject import axes, capacity, effort
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.snapshot import Snapshot
from torchdoctor.worker.subject.step import outputs_in
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import containers, holdings
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import Observer, tracer, unobserved

MAX_CALLS = 300  # between a model's output and its loss


@dataclass(frozen=True)
class _Slot:
    """Stands for one of the model's outputs, or for a result that was computed from them."""

    number: int


class Captured(Observer):
    """One call of a model. Once that has returned, it records the calls that make a loss of the output."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.model, self.inputs, self._snapshot = model, inputs.changed(lambda _, t: _copy(t)), Snapshot(model)
        placed = [*model.parameters()] or [tensor for _, tensor in inputs.tensors()]
        self._device = machine.kind if any(facts(tensor).device != HOST for tensor in placed) else HOST
        self._on_host = {name for name, tensor in inputs.tensors() if facts(tensor).device == HOST != self._device}
        self._slots, self._count = WeakIdKeyDictionary(), 0
        self._calls: list[Call] = []
        self._root: _Slot | None = None

    def returned(self, output: Any) -> None:
        self._number(outputs_in(output))

    def called(self, call: Call, result: Any) -> None:
        follows = call.outermost and len(self._calls) < MAX_CALLS and any(t in self._slots for t in call.tensors())
        made = containers.tensors_in((result,))
        if follows and (made or call.name in ("item", "__float__")):
            given = containers.map_tensors((call.args, call.kwargs), lambda t: self._slots.get(t) or _copy(t))
            self._calls.append(replace(call, args=given[0], kwargs=given[1]))
            self._number(made)

    def differentiated(self, loss: torch.Tensor) -> None:
        self._root = self._slots.get(loss)

    def _number(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self._slots[tensor], self._count = _Slot(self._count), self._count + 1

    def subject(
        self, file: str, options: Options, fits: bool, optimizers: Sequence[Any], others: Sequence[nn.Module]
    ) -> Subject:
        """This changes the script's own model, so the script must not go on in this process."""
        self._snapshot.restore()
        with unobserved():
            for tensor in holdings.state_of(self.model):
                if tensor.is_cpu and tensor.is_shared():  # even a fork would write through to the script's
                    tensor.data = tensor.data.clone()
        recipe = Recipe(fits=fits and capacity.weight_bytes(self.model) <= capacity.weights_limit())
        subject = Subject(self.model, file, options, recipe, self._device, optimizers=optimizers, other_models=others)
        subject.on_host = self._on_host
        subject.use(self.inputs.changed(self._as_the_weights))
        effort.choose_batch(subject)
        effort.assess(subject)
        self.lend_loss(subject)
        return subject

    def lend_loss(self, subject: Subject) -> None:
        """To a subject that has been given these inputs."""
        with channel.tolerating():  # its targets may not follow a smaller input
            loss = functools.partial(self._loss, axes.batch_of(subject.given) or 1, axes.batch_of(subject.inputs) or 1)
            if self._root and subject.recipe.fits:
                subject.step(loss_of=loss).backward()
                subject.loss = loss

    def _as_the_weights(self, _: str, tensor: torch.Tensor) -> torch.Tensor:
        """The script's autocast does not cover the probes."""
        weight = next(self.model.parameters(), tensor)
        return tensor.to(weight.dtype) if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    def _loss(self, batch: int, new_batch: int, output: Any) -> torch.Tensor:
        values = outputs_in(output)

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                return values[leaf.number]
            if not isinstance(leaf, torch.Tensor) or isinstance(leaf, nn.Parameter):
                return leaf
            has_samples = leaf.dim() and len(leaf) % batch == 0
            return axes.cycled(leaf, 0, len(leaf) // batch * new_batch) if has_samples else leaf.clone()

        for call in self._calls:
            args, kwargs = containers.mapped((call.args, call.kwargs), filled)
            tracer.running.origin = call.origin  # so that what goes wrong here has the script's line
            try:
                values += containers.tensors_in((call.function(*args, **kwargs),))
            finally:
                tracer.running.origin = None
        assert self._root
        return values[self._root.number]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with unobserved():
        if isinstance(tensor, nn.Parameter) or facts(tensor).blank:
            return tensor
        copy = tensor.detach().clone().requires_grad_(tensor.requires_grad and tensor.is_leaf)
        facts(copy).filled = facts(tensor).filled
        return copy
