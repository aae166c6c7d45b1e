"""Whether samples influence one another, and where a NaN planted in one of them comes out."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchdoctor.records.batch import Mixing, NoSpread, Spread
from torchdoctor.records.common import Observation
from torchdoctor.rules.batch_size_changed import BatchReshaped
from torchdoctor.source import mentions
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses import first_mixing, independence
from torchdoctor.worker.analyses.finiteness import worst_in
from torchdoctor.worker.analyses.independence import Model
from torchdoctor.worker.analyses.trial import attempt
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject import axes, preparation
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.snapshot import Snapshot
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import holdings
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.tracer import Observer, tracer, unobserved

MAX_CELLS = 16
PRIMES = (3, 5, 7, 11)


@probe(needs={Need.VALUES}, passes=4, feeds={"batch-mixing", "sequence-first", "batch-size-changed"})
def batches(subject: Subject) -> Iterator[Observation]:
    """Replace one sample, in eval mode, where not even batch norm may mix them."""
    if subject.inputs.batch_axis is None:
        yield NoSpread("no-batch")
        return
    with subject.lightly():
        preparation.for_predicting(subject)
    snapshot = Snapshot(subject.model)
    model, evidence = _forgetful(subject, snapshot), subject.inputs.batch_evidence
    axis = subject.inputs.batch_axis if evidence else 0
    for inputs in _distinctly_sized(replace(subject.inputs, batch_axis=axis)):
        with tracer.watching(_Sequences()) as sequences:
            if not (trial := attempt(model, inputs, thrift=False)).error:
                break
    if trial.error:
        raise trial.error
    trial.inputs = inputs  # its own copy may be large
    count, base = inputs.lead.shape[axis], independence.comparable(trial.outputs)
    if count < 2 or "NaN" in map(worst_in, base):
        yield NoSpread("no-batch" if count < 2 else "not-finite")
        return
    if trial.refolded and trial.refolded_by and base and all(count not in output.shape for output in base):
        yield BatchReshaped(trial.refolded_by.describe(), trial.refolded.got, trial.refolded.want)
        yield NoSpread("reshaped")
        return
    effect = independence.effect_of_replacing(model, inputs, axis, base)
    if effect.mixed and not _is_repeatable(base, independence.outputs_for(model, inputs)):
        yield NoSpread("stateful")
        return
    other_is_batch = effect.mixed is not False and axis == 0 and _is_batch(model, inputs, 1, base)
    if effect.mixed:
        origin, appended = first_mixing.find(_forgetful(subject, snapshot, lightly=False), inputs, axis)
        yield Mixing(
            origin.describe() if origin else None,
            sequence_first=getattr(origin and origin.module, "batch_first", True) is False,
            change=effect.change,
            evidence=evidence,
            other_axis_is_batch=other_is_batch,
            lone_sequence=sequences.saw_a_lone_one,
            has_links=_has_links(subject.model, inputs, count),
            gives_pairs=any(output.shape[:2] == (count, count) for output in base) and not axes.is_square(inputs),
            appended=appended,
            has_weights=next(subject.model.parameters(), None) is not None,
            has_environment=mentions.imports_any(subject.files, "gym", "gymnasium"),
        )
    yield _spread(model, inputs, 1 if other_is_batch and not evidence else axis)


def _distinctly_sized(inputs: Inputs) -> Iterator[Inputs]:
    """A batch as long as another axis hides which of the two an output has. The model may take no other, though."""
    if axes.is_square(inputs) or (axes.batch_of(inputs) == 1 and inputs.lead.dim() > 1):
        yield axes.with_batch(inputs, next(size for size in PRIMES if size not in inputs.lead.shape[:3]))
    yield inputs


def _forgetful(subject: Subject, snapshot: Snapshot, lightly: bool = True) -> Model:
    """Calls the model from the same state every time."""

    def call(*args: Any, **kwargs: Any) -> Any:
        snapshot.restore()
        with subject.lightly() if lightly else contextlib.nullcontext():
            return subject.model(*args, **kwargs)

    return call


class _Sequences(Observer):
    saw_a_lone_one = False

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if getattr(module, "batch_first", True) is False and args and isinstance(args[0], torch.Tensor):
            self.saw_a_lone_one |= args[0].dim() < 2 + args[0].is_floating_point() or args[0].shape[1] == 1


def _has_links(model: nn.Module, inputs: Inputs, count: int) -> bool:
    """An adjacency matrix, or the two ends of each edge."""
    held = (holding.value for holding in holdings.holdings(model) if isinstance(holding.value, torch.Tensor))
    others = [tensor for _, tensor in inputs.tensors() if tensor is not inputs.lead] + [*model.buffers(), *held]
    matrices = [tensor for tensor in others if tensor.dim() == 2]
    return any(t.shape == (count, count) or (t.dtype == torch.int64 and len(t) == 2 != count) for t in matrices)


def _is_repeatable(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    pairs = list(zip(first, second, strict=False))
    return all(a.shape == b.shape and not (a.numel() and independence.moved(a, b).any()) for a, b in pairs)


def _is_batch(model: Model, inputs: Inputs, axis: int, base: list[torch.Tensor]) -> bool:
    """Its slices are independent, and reversing them reverses the output."""
    lead = inputs.lead
    if lead.dim() < axis + 1 + lead.is_floating_point() or lead.shape[axis] < 2:
        return False
    effect = independence.effect_of_replacing(model, inputs, axis, base)
    if effect.mixed is not False or not effect.responds:
        return False
    count = lead.shape[axis]
    if any(tensor.shape[:2] != lead.shape[:2] for _, tensor in inputs.tensors()):
        return True  # we cannot tell how to reverse the others
    reversed_outputs = independence.outputs_for(model, inputs.changed(lambda _, tensor: tensor.flip(axis)))
    before, after = base[0], reversed_outputs[0]
    axes = [along for along, size in enumerate(before.shape) if size == count]
    return not axes or any(not independence.moved(before.flip(along), after).any() for along in axes)


class _Planter(Observer):
    """Tokens cannot be NaN, so it goes into their embedding."""

    def __init__(self, shape: torch.Size, axis: int) -> None:
        self._shape, self._axis, self.planted = shape, axis, False

    def called(self, call: Call, result: Any) -> None:
        if call.outermost and call.name == "embedding" and not self.planted and result.shape[:-1] == self._shape:
            self.planted = True
            with unobserved():
                result.data.select(self._axis, 0).fill_(torch.nan)


def _spread(model: Model, inputs: Inputs, axis: int) -> Spread | NoSpread:
    name, lead = next(inputs.tensors())
    count, poisoned = lead.shape[axis], lead.detach().clone()
    if lead.is_floating_point():
        poisoned.select(axis, 0).fill_(torch.nan)
    planter = _Planter(lead.shape, axis)
    planter.planted = lead.is_floating_point()
    with channel.tolerating() as failed, tracer.watching(planter):
        outputs = independence.outputs_for(model, inputs.changed(lambda _, t: poisoned if t is lead else t))
    if failed:
        return NoSpread("refused")
    if not planter.planted:
        return NoSpread("integers")
    with compat.functions_off():
        layouts = [layout for output in outputs[:1] for layout in independence.samples_touched(output.isnan(), count)]
    if not layouts:
        return NoSpread("no-sample-axis")
    reached = next((layout for layout in layouts if not layout[1:].any()), layouts[0])
    where = f"`{name}`" if lead.is_floating_point() else f"the embedding of `{name}`"
    planted = tuple(sample == 0 for sample in range(min(count, MAX_CELLS)))
    return Spread(planted, tuple(reached[:MAX_CELLS].tolist()), axis, where)
