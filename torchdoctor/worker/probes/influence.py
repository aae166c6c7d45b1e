"""Whether each input reaches an output, and whether changing it changes one."""

import ast
import math
from collections.abc import Iterator

import torch

from torchdoctor.records.common import Observation
from torchdoctor.rules.dead_input import DeadInput
from torchdoctor.source import mentions, reading
from torchdoctor.worker.analyses import attributes
from torchdoctor.worker.analyses.bench import Bench, with_values
from torchdoctor.worker.analyses.comparing import (
    SAME_SHAPE,
    distance,
    is_masklike,
    outputs_differ,
    shaken,
    twin_of,
)
from torchdoctor.worker.analyses.recording import (
    READS,
    VIEWS,
    Node,
    Recording,
    reach,
)
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.tracing import layers, sites

MAX_INPUTS = 6
CLEARLY = 1e-3


@comparison(passes=2, feeds={"dead-input"})
def influence(bench: Bench) -> Iterator[Observation]:
    passes = bench.base, bench.train
    ends = [node for each in passes for node in (*each.returned, *each.named(READS))]
    alive = set().union(*(node.sources for node in ends))
    alive |= {each.label_of(tensor) or "" for each in passes for tensor in each.outputs}
    if not bench.base.head or not bench.base.head.sources:
        return  # its inputs have gone through code that is not watched
    all_count = len(bench.tensors) <= MAX_INPUTS and bench.is_steady
    for label, tensor in list(bench.tensors.items())[:MAX_INPUTS]:
        if label not in alive:
            all_count = False
            yield from _unreached(bench, label)
        elif label in bench.base.head.sources and not is_masklike(tensor) and bench.is_steady:
            inputs = with_values(bench.inputs, {label: shaken(tensor)})
            other = bench.other if list(bench.signals) == [label] else bench.attempt(inputs)
            if not other or not outputs_differ(bench.base, other):
                all_count = False
                in_training = other and bench.attempt(inputs, training=True)
                if other and in_training and not outputs_differ(bench.train, in_training):
                    yield from _cancelled(bench, label, other)
    if all_count and len(bench.tensors) > 1:
        yield bench.proved("uses-inputs")


def _unreached(bench: Bench, label: str) -> Iterator[DeadInput]:
    derived = [node for node in bench.train.nodes if label in node.sources]
    worked_on = [node for node in derived if node.name not in VIEWS | {"getitem", "detach", "unbind"}]
    bench.attempt(bench.inputs, training=True)
    kept = (
        item for each in attributes.attributes_of(bench.model, with_weights=False).values() for item in each.tensors
    )
    if worked_on and any(
        tensor.shape == node.value.shape and torch.equal(tensor, node.value)
        for tensor in kept
        for node in derived[-3:]
        if node.value is not None
    ):
        return  # the model keeps the result, for its caller
    if worked_on and worked_on[-1].is_own and (at := (last := worked_on[-1].describe()).at):
        is_mask = is_masklike(bench.tensors[label])
        yield DeadInput(label, "dropped", at, last, may_be_used=mentions.may_be_used_in_a_branch(at), is_mask=is_mask)
    elif not derived and not bench.is_guessed and sites.is_users(file := layers.file_of(bench.model)):
        forward = signatures.source_tree(type(bench.model).forward)
        parameters = getattr(getattr(forward, "args", None), "args", ())
        is_named = any(
            getattr(node, "id", None) == label for node in ast.walk(forward)
        )  # its shape may be all that is wanted
        for parameter in (each for each in parameters if each.arg == label and not is_named):
            yield DeadInput(label, "unread", reading.span_of(file, parameter))


def _cancelled(bench: Bench, label: str, other: Recording) -> Iterator[DeadInput]:
    """At one stroke. An effect that fades from layer to layer is another fault."""

    def change(node: Node) -> float:
        return distance(node.value, twin.value) if (twin := twin_of(node, other)) else math.nan

    for node in reach([bench.base.head] if bench.base.head else []):
        if label not in node.sources or not _can_cancel(node) or not change(node) < 5 * SAME_SHAPE:
            continue
        if any(change(parent) > CLEARLY for parent in node.parents):
            yield DeadInput(label, "cancelled", node.describe().cause, node.describe())
            return


def _can_cancel(node: Node) -> bool:
    """Over an axis of size 1 these cancel everything, which is another fault."""
    if node.value is None or node.value.dim() < 2 or node.value.numel() == len(node.value):
        return False
    if "softmax" in node.name:
        return isinstance(along := node.call.argument(1, "dim"), int) and node.value.shape[along] > 1
    return "norm" in node.name or node.name == "sub"
