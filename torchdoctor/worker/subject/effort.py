"""How much arithmetic a forward pass is, counted and not timed, so that every machine makes the same choices."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from torchdoctor.records.job import Recipe
from torchdoctor.records.units import MIB
from torchdoctor.worker import channel
from torchdoctor.worker.subject import axes
from torchdoctor.worker.subject.capacity import thrifty, weight_bytes, working_limit
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.tracer import Observer, tracer

# About where five real steps cost more than the imports that tensors without data need.
HEAVY_PRODUCTS, HEAVY_BYTES = 10**9, 64 * MIB
MAX_PRODUCTS = 10**11  # the probes make some 35 passes, which past this would take minutes
SLOW_PRODUCTS, SMALL_SIDES = 10**10, (64, 128, 256)  # five halvings of 64 still leave more than one place
SMALL_BATCH, LARGE_BATCH = 3, 8
BUSY_OPERATORS, MAX_OPERATORS = 1000, 5000  # each costs our own time, however small it is
SHORT_SEQUENCE, SHORTER_SEQUENCE = 32, 16
_last: list[Any] = []  # inputs, and the effort that they took


class _Effort(Observer):
    def __init__(self) -> None:
        self.products = self.bytes = self.operators = 0

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        self.bytes += sum(tensor.numel() * tensor.element_size() for tensor in outputs[:1])
        self.operators += 1
        factor: Any = op.inputs[-1][1] if op.inputs else None
        if op.info.name in ("mm", "addmm", "bmm", "baddbmm"):
            self.products += outputs[0].numel() * factor.shape[-2]
        elif op.info.name == "convolution":
            self.products += outputs[0].numel() * op.args[1].shape[1:].numel()
        elif op.info.name == "mkldnn_rnn_layer":  # which a simulated GPU takes one time step at a time
            self.operators += 10 * len(op.args[0])


def choose_batch(subject: Subject) -> None:
    """One sample cannot show mixing, and batch norm refuses to train on it. Raises if the given batch fails too."""
    count, given = axes.batch_of(subject.given), subject.given
    is_one_sequence = count == given.batch_axis == 1 and not given.batch_evidence
    if count and not 1 < count <= LARGE_BATCH and given.lead.dim() > 1 and not is_one_sequence:
        with channel.tolerating():
            recipe = replace(subject.recipe, batch=SMALL_BATCH)
            _effort_of(subject, inputs := subject.sized(recipe))
            subject.recipe, subject.inputs = recipe, inputs
            return
    _effort_of(subject, subject.inputs)


def assess(subject: Subject) -> str | None:
    """Note in the recipe whether it is heavy, and can be probed with values at all. Says how the inputs were cut."""
    effort, cut = _effort_of(subject, subject.inputs), None
    for recipe, words in _smaller(subject, effort):
        with channel.tolerating():
            lighter = _effort_of(subject, inputs := subject.sized(recipe))
            if 2 * lighter.operators <= effort.operators or 2 * lighter.products < effort.products:
                subject.recipe, subject.inputs, effort, cut = recipe, inputs, lighter, words
                break
    size = effort.bytes + weight_bytes(subject.model)
    fits = subject.recipe.fits and effort.products <= MAX_PRODUCTS and effort.bytes <= working_limit()
    is_heavy, is_busy = effort.products > HEAVY_PRODUCTS or size > HEAVY_BYTES, effort.operators > BUSY_OPERATORS
    subject.recipe = replace(subject.recipe, fits=fits, heavy=is_heavy, busy=is_busy)
    return cut


def bytes_made(subject: Subject, inputs: Inputs) -> int:
    return _effort_of(subject, inputs).bytes


def _effort_of(subject: Subject, inputs: Inputs) -> _Effort:
    if _last and _last[0] is inputs:
        return _last[1]
    subject.reset()  # it may have kept something of the size that it last saw
    subject.model.train()
    with thrifty(), tracer.watching(_Effort()) as effort:
        subject.forward(inputs)
    _last[:] = inputs, effort
    return effort


def _smaller(subject: Subject, effort: _Effort) -> Iterator[tuple[Recipe, str]]:
    """Smaller inputs that are worth trying, and how each is told to the user."""
    is_slow = effort.products > SLOW_PRODUCTS or effort.bytes > working_limit()
    length, recipes = SHORTER_SEQUENCE if is_slow else SHORT_SEQUENCE, [subject.recipe]
    if is_slow and (axes.batch_of(subject.inputs) or 0) > SMALL_BATCH and subject.inputs.lead.dim() > 1:
        recipes.insert(0, replace(subject.recipe, batch=SMALL_BATCH))
    if (is_slow or effort.operators > MAX_OPERATORS) and (axes.length_of(subject.inputs) or 0) > SHORT_SEQUENCE:
        for steps in dict.fromkeys((length, SHORT_SEQUENCE)):
            yield from ((replace(each, length=steps), f"sequences were cut to {steps} steps") for each in recipes)
    if is_slow and subject.recipe.fits and (given := axes.sides_of(subject.inputs)):
        for most in SMALL_SIDES:
            if (sides := tuple(min(side, most) for side in given)) != given:
                words = f"images were cut to {'×'.join(map(str, sides))}"
                yield from ((replace(each, sides=sides), words) for each in recipes)
