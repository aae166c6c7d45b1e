"""Innocent reasons for a missing gradient: chance, a guessed size, or a cut that was meant."""

import ast
import re

import torch
from torch import nn

from torchdoctor.records.common import Weight
from torchdoctor.source import mentions
from torchdoctor.worker import channel
from torchdoctor.worker.analyses.flow import Cut
from torchdoctor.worker.analyses.learning import Experiment
from torchdoctor.worker.providers.guess.constructor import Passthrough
from torchdoctor.worker.providers.guess.templates import STEPS
from torchdoctor.worker.subject import axes
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.tracer import unobserved

MAX_RETRIES = 4
LONG = 64  # steps
NARROW = 8  # a layer of this few units may start with all of them dead
_PRETRAINED = re.compile(r"pretrained(?!=False)|\bweights=(?!None)|hub\.load")
_FROZEN_ON_PURPOSE = re.compile(
    r"teacher|target|\bema|_ema|momentum|frozen|freez|backbone|pretrained|stop.?grad|\bsg\b|\bfixed|probe|"
    r"straight.?through|no.grad(?!\()|key_enc|encoder_k|_old|old_|reference|ref_model|prior|rnd",
    re.IGNORECASE,
)


def rule_out_chance(subject: Subject, experiment: Experiment) -> None:
    """A gradient may be zero because of the weights that were drawn, or the size that was guessed."""

    def zero() -> list[str]:
        return [name for name in experiment.starved() if name in experiment.touched]

    def try_with(inputs: Inputs) -> bool:
        varies = experiment.varies  # another path on other inputs is no sign of a random one
        try:
            with channel.held_back():
                experiment.step(0, inputs)
        except Exception as error:
            channel.debug(error)
            return False
        finally:
            experiment.varies = varies
        return True

    # ReLU units that are dead for one sign of their weights are alive for the other. A dropped chunk stays dead.
    def doubtful() -> list[str]:
        narrow = [name for name in zero() if experiment.touched[name] and len(experiment.parameters[name]) <= NARROW]
        return narrow + [name for name, _ in experiment.dead_parts()]

    def try_negated(names: list[str]) -> None:
        owners = {subject.model.get_submodule(name.rpartition(".")[0]) for name in names}
        _negate(owners)
        try_with(subject.inputs)
        _negate(owners)

    if len(doubtful()) > MAX_RETRIES:
        try_negated(doubtful())
    for name in doubtful()[: 2 * MAX_RETRIES]:
        try_negated([name])
    # A small image or a short sequence shrinks to one place, over which pooling and attention do nothing.
    if (subject.recipe.guessed or subject.recipe.sides) and (zero() or any(experiment.dead_parts())):
        if any(tensor.dim() > 3 for _, tensor in subject.inputs.tensors()):
            experiment.size_is_fixed = not try_with(subject.inputs.changed(_with_sides_doubled))
        elif axes.length_of(subject.inputs, axis := subject.inputs.batch_axis or 0) == STEPS:
            experiment.size_is_fixed = not try_with(axes.with_length(subject.inputs, axis, LONG))


def _negate(owners: set[nn.Module]) -> None:
    with unobserved():
        for name, parameter in (named for owner in owners for named in owner.named_parameters(recurse=False)):
            is_chosen = name == "bias" and parameter.abs().max() > 1  # torch draws none so large
            if parameter.is_floating_point() and not is_chosen:
                parameter.data.neg_()


def _with_sides_doubled(_: str, tensor: torch.Tensor) -> torch.Tensor:
    """With new values: the copies in a tiled image would cancel as one place does."""
    if tensor.dim() < 4 or not tensor.is_floating_point():
        return tensor
    return tensor.new_empty((*tensor.shape[:-2], 2 * tensor.shape[-2], 2 * tensor.shape[-1])).uniform_()


def for_zero(subject: Subject, experiment: Experiment, names: list[str]) -> str | None:
    if experiment.varies:
        return "the model picks its path at random, so their turn may come"
    if any(isinstance(module, Passthrough) for module in subject.model.modules()):
        return "`passthrough()` stands in for a module that may give them a part"
    if subject.recipe.guessed and any(argument.value is None for argument in subject.inputs.arguments):
        return "an input that was guessed as None may be the one that they work on"
    if (subject.recipe.init_guessed or subject.recipe.sides) and experiment.size_is_fixed:
        return "the size of input that was tried may be too small for them to matter"
    if all(_is_last_of_its_kind(subject.model, name, experiment) for name in names):
        return "only in the last of several blocks, of whose result a part may be read on purpose"
    return None


def _is_last_of_its_kind(model: nn.Module, name: str, experiment: Experiment) -> bool:
    """Where only a class token is read, what the last block does to the other tokens makes no difference."""
    parts = name.split(".")
    for depth, part in enumerate(parts[:-1]):
        blocks = model.get_submodule(".".join(parts[:depth]))
        if isinstance(blocks, nn.ModuleList) and len(blocks) > 1 and part == str(len(blocks) - 1):
            twin = ".".join([*parts[:depth], str(len(blocks) - 2), *parts[depth + 1 :]])
            if experiment.learns_wholly(twin):
                return True
    return False


def is_deliberate(cut: Cut, weights: list[Weight], has_graph: bool) -> bool:
    if cut.origin.site is None or cut.kind == "function":
        return True
    if cut.kind in ("discrete", "no_grad") and not has_graph:  # a model that only predicts
        return True
    words = [mentions.surroundings(cut.origin.site.span), *(weight.name for weight in weights[:1])]
    built = mentions.node_at(weights[0].built) if weights[0].built else None
    is_pretrained = built is not None and _PRETRAINED.search(ast.unparse(built))
    return cut.kind in ("detach", "no_grad") and bool(is_pretrained or _FROZEN_ON_PURPOSE.search("\n".join(words)))
