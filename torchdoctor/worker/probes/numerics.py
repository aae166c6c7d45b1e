"""Look for NaN and Inf in the outputs and gradients, on ordinary inputs and on those at the edge."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import nn

from torchdoctor.records.numerics import NonFinite, NonFiniteInput
from torchdoctor.records.reasons import Gap
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses import finiteness, independence
from torchdoctor.worker.analyses.finiteness import Finiteness, worst_in
from torchdoctor.worker.analyses.graphs import NodeOrigins
from torchdoctor.worker.providers.file.session import reseed
from torchdoctor.worker.providers.guess import vocabulary
from torchdoctor.worker.subject import step
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.events import place_of
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import tracer, unobserved


def clean_inputs(subject: Subject) -> None:
    """The file's own NaN would hide the model's, and every other probe's result."""

    def clean(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if worst_in(tensor) != "NaN":
            return tensor
        with unobserved():
            holes, origin = tensor.isnan(), facts(tensor).origin
            channel.send(NonFiniteInput(name, int(holes.sum()), tensor.numel(), place_of(origin)))
            return torch.where(holes, torch.randn_like(tensor), tensor)

    subject.inputs = subject.inputs.changed(clean)


def probe(subject: Subject) -> bool:
    """Whether the outputs are finite on ordinary inputs."""
    channel.stage("looking for NaN")
    if found := _hunt(subject, subject.inputs):
        if subject.recipe.init_guessed and found.born.layer is None and not found.in_backward:
            channel.send(Gap("guess-gives-nan", detail=found.value, at=found.born.at))
        else:
            channel.send(found)
        return found.in_backward
    channel.stage("trying edge inputs")
    for edge, inputs in _edges(subject):
        try:
            found = _hunt(subject, inputs)
        except Exception as error:  # torch or the model rejects it, so it is no input that the model can get
            channel.debug(error)
            subject.rebuild()
            continue
        if found:
            channel.send(replace(found, edge=edge))
    return True


def _hunt(subject: Subject, inputs: Inputs) -> NonFinite | None:
    """Tracing costs a pass over every tensor, so it is done only when there is something to trace."""
    if not any(worst_in(tensor) for _, tensor in _step(subject, inputs)):
        return None
    subject.rebuild()  # batch norm has the NaN in its statistics
    with tracer.watching(NodeOrigins()) as origins, tracer.watching(Finiteness(origins)):
        results = _step(subject, inputs)
    found = next(filter(None, (finiteness.explain(tensor, name) for name, tensor in results)), None)
    if not found and any(worst_in(tensor) == "NaN" for _, tensor in results):
        channel.send(Gap("untraced-nan"))
    subject.rebuild()
    return found


def _step(subject: Subject, inputs: Inputs) -> list[tuple[str, torch.Tensor]]:
    reseed(0)
    model = subject.model.train()
    model.zero_grad()
    outputs = step.outputs_in(subject.forward(inputs))
    results = [("the output", output) for output in outputs]
    if (loss := step.loss_of(outputs)) is not None:
        try:
            loss.backward()
        except RuntimeError as error:  # the training probe reports it
            channel.debug(error)
    gradients = ((name, parameter.grad) for name, parameter in step.trainable(model).items())
    return results + [(f"the gradient of `{name}`", gradient) for name, gradient in gradients if gradient is not None]


def _edges(subject: Subject) -> Iterator[tuple[str, Inputs]]:
    """One sample at a time: a whole batch of zeros upsets even a sound batch norm."""
    inputs, lead = subject.inputs, independence.lead_of(subject.inputs)
    if lead is None or not lead.dim() or not lead.numel():
        return
    axis = inputs.batch_axis or 0

    def with_sample(value: float, wanted: Callable[[str, torch.Tensor], bool]) -> Inputs:
        def change(name: str, tensor: torch.Tensor) -> torch.Tensor:
            along = next((a for a in (axis, 0) if a < tensor.dim() and tensor.shape[a] == lead.shape[axis]), None)
            if along is None or not wanted(name, tensor):
                return tensor
            changed = tensor.detach().clone()
            changed.select(along, -1).fill_(value)
            return changed.requires_grad_(tensor.requires_grad)

        return inputs.changed(change)

    has_lengths = any(vocabulary.role_of(name) == "lengths" for name, _ in inputs.tensors())
    if lead.is_floating_point():
        # Inputs that had to be guessed positive are probabilities or the like, for which zero may be out of bounds.
        if not (subject.recipe.guessed and lead.min() > 0):
            yield "a sample of zeros", with_sample(0, lambda _, tensor: tensor is lead)
            yield "a sample whose values are all equal", with_sample(1, lambda _, tensor: tensor is lead)
    elif lead.dim() > 1 and lead.dtype != torch.bool and not has_lengths:  # they would say that it is not empty
        yield "a sample that is all padding", with_sample(_padding_id(subject.model), lambda _, tensor: tensor is lead)
    for name, mask in inputs.tensors():
        if vocabulary.role_of(name) == "mask" and mask.dim() > 1 and mask.numel() and mask is not lead:
            visible = float(mask.flatten()[0])  # no mask hides the first position
            if visible in (0, 1) and not (mask.is_floating_point() and not mask.any()):
                yield f"a sample that `{name}` hides entirely", with_sample(1 - visible, lambda _, t, m=mask: t is m)  # type: ignore[misc]


def _padding_id(model: nn.Module) -> int:
    with compat.functions_off():
        named = (value for module in model.modules() for name, value in vars(module).items() if _is_pad_id(name))
        return next((value for value in named if type(value) is int), 0)


def _is_pad_id(name: str) -> bool:
    return "pad" in name.lower() and name.lower().endswith(("id", "idx", "index", "token"))
