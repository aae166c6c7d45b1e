"""Which parameters learn, and for each one that does not, why."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.records.gradient import ZeroGradient
from torchdoctor.worker import channel
from torchdoctor.worker.analyses.graphs import is_freed_graph_error
from torchdoctor.worker.analyses.learning import Learning, Named
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject import axes, preparation
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.step import trainable
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.tracer import unobserved

SEEDS, RETRIES = 5, 4
SHORT, LONG = 8, 64  # steps
NARROW = 8  # a layer of this few units may start with all of them dead


@probe(needs={Need.NO_LOOP}, passes=2, feeds={"gradient-cut", "unused-parameter", "zero-gradient"})
def gradients(subject: Subject) -> Iterator[Observation]:
    model, learning = subject.model, Learning()
    preparation.perturb(model)
    everything = [(model, name, parameter) for name, parameter in trainable(model).items()]

    def suspects(fed: bool = False) -> list[Named]:
        current = set(map(id, model.parameters()))  # forward may have put another in its place
        trained = (named for named in everything if id(named[2]) in current and not learning.flow.is_written(named[2]))
        found = (named for named in trained if learning.is_suspect(named[2]))
        return [named for named in found if not fed or id(named[2]) in learning.fed]

    for seed in range(SEEDS):
        try:
            learning.step(subject, seed)
        except RuntimeError as error:
            if not seed or not is_freed_graph_error(error):  # the training probe reports a graph that is carried over
                raise
            break
        if not suspects():
            break

    # ReLU units that are dead for one sign of their weights are alive for the other. A dropped chunk stays dead.
    def maybe_dead() -> list[nn.Module]:
        narrow = (
            (n, p) for _, n, p in suspects(True) if learning.rows[id(p)] and (len(p) <= NARROW or learning.learns(p))
        )
        return list(dict.fromkeys(layers.owner_of(model, name) for name, _ in narrow))

    if len(maybe_dead()) > RETRIES:
        _retry(subject, learning, subject.inputs, maybe_dead())
    for owner in maybe_dead()[: 2 * RETRIES]:
        _retry(subject, learning, subject.inputs, [owner])
    larger = _larger(subject.inputs) if (subject.recipe.guessed or subject.recipe.sides) and suspects(True) else None
    size_is_fixed = larger is not None and not _retry(subject, learning, larger, [])
    for seen, _ in learning.explain(suspects(), everything, subject.files):
        yield replace(seen, size_is_fixed=size_is_fixed) if isinstance(seen, ZeroGradient) else seen


def _retry(subject: Subject, learning: Learning, inputs: Inputs, negated: list[nn.Module]) -> bool:
    _negate(negated)
    with channel.held_back(), channel.tolerating() as failed:
        learning.step(subject, 0, inputs)
    _negate(negated)
    return not failed


def _negate(owners: list[nn.Module]) -> None:
    with unobserved():
        for name, parameter in (named for owner in owners for named in owner.named_parameters(recurse=False)):
            is_chosen = name == "bias" and parameter.abs().max() > 1  # torch draws none so large
            if parameter.is_floating_point() and not is_chosen:
                parameter.data.neg_()


def _larger(inputs: Inputs) -> Inputs | None:
    """A small image or a short sequence shrinks to one place, over which pooling and attention do nothing."""

    def doubled(_: str, tensor: torch.Tensor) -> torch.Tensor:
        """With new values: the copies in a tiled image would cancel as one place does."""
        if tensor.dim() < 4 or not tensor.is_floating_point():
            return tensor
        return tensor.new_empty((*tensor.shape[:-2], 2 * tensor.shape[-2], 2 * tensor.shape[-1])).uniform_()

    if any(tensor.dim() > 3 for _, tensor in inputs.tensors()):
        return inputs.changed(doubled)
    return axes.with_length(inputs, LONG) if (axes.length_of(inputs) or LONG) < SHORT else None
