"""NaN and Inf in a step: on ordinary inputs, and on zeros, equal values, all padding and all masked."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from torchdoctor.records.common import Observation
from torchdoctor.records.numerics import NonFinite
from torchdoctor.records.reasons import Gap
from torchdoctor.worker import channel
from torchdoctor.worker.analyses import finiteness
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject import axes
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.tracer import Observer, tracer


@probe(needs={Need.VALUES}, passes=3, feeds={"non-finite", "fragile-input", "half-overflow"})
def non_finite(subject: Subject) -> Iterator[Observation]:
    with tracer.watching(_Padding(subject.inputs)) as padding:
        found = finiteness.in_a_step(subject, subject.step)
    if not found:
        yield from _at_the_edges(subject, list(_edges(subject, padding.token or 0)))
    elif not subject.build:
        return  # the script's own steps are watched for that
    elif isinstance(found, NonFinite) and subject.recipe.init_guessed and not (found.born.layer or found.in_backward):
        yield Gap("guess-gives-nan", detail=found.value, at=found.born.at)
    else:
        yield found


def _at_the_edges(subject: Subject, edges: list[tuple[str, Inputs]]) -> Iterator[Observation]:
    for edge, inputs in edges:
        subject.reset()
        with channel.tolerating():  # torch or the model rejects it, so it is no input that the model can get
            if found := finiteness.in_a_step(subject, functools.partial(subject.step, inputs)):
                yield replace(found, edge=edge) if isinstance(found, NonFinite) else found


class _Padding(Observer):
    """Finds the token that the model compares its input with, or that its embedding leaves out."""

    def __init__(self, inputs: Inputs) -> None:
        self._lead = inputs.lead
        self.token: int | None = None

    def calling(self, call: Call) -> None:
        name = call.name.strip("_")
        if name in ("eq", "ne", "embedding") and self.token is None and call.tensors()[0].dtype == torch.int64:
            token = call.argument(2, "padding_idx") if name == "embedding" else call.argument(1, "other")
            if type(token) is int and token >= 0 and call.tensors()[0].numel() == self._lead.numel():
                self.token = token


def _edges(subject: Subject, padding: int) -> Iterator[tuple[str, Inputs]]:
    """One sample at a time: a whole batch of zeros upsets even a sound batch norm."""
    inputs, lead, axis = subject.inputs, subject.inputs.lead, subject.inputs.batch_axis or 0
    if lead is None or not lead.dim() or not lead.numel():
        return

    def with_sample(value: float, target: torch.Tensor) -> Inputs:
        along = next((a for a in (axis, 0) if a < target.dim() and target.shape[a] == lead.shape[axis]), None)
        changed = target.detach().clone()
        if along is not None:
            changed.select(along, -1).fill_(value)
        return inputs.changed(lambda _, t: changed.requires_grad_(t.requires_grad) if t is target else t)

    has_lengths = any(axes.is_lengths(inputs, tensor) for _, tensor in inputs.tensors())
    if lead.is_floating_point():
        # Inputs that had to be guessed positive are probabilities or the like, for which zero may be out of bounds.
        if not (subject.recipe.guessed and lead.min() > 0):
            yield "a sample of zeros", with_sample(0, lead)
            yield "a sample whose values are all equal", with_sample(1, lead)
    elif lead.dim() > 1 and lead.dtype != torch.bool and not has_lengths:  # they would say that it is not empty
        yield "a sample that is all padding", with_sample(padding, lead)
    for name, mask in inputs.tensors():
        if axes.is_mask(inputs, mask) and mask.numel() and not (mask.is_floating_point() and not mask.any()):
            visible = mask.flatten()[0]
            if float(visible) in (0, 1) and (mask[..., 0] == visible).all():  # no mask hides the first position
                yield f"a sample that `{name}` hides entirely", with_sample(1 - float(visible), mask)
