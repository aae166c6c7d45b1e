"""Slips that the graph of one training pass shows by itself."""

import ast
from collections.abc import Iterator
from typing import Any

from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.records.gradient import LoneStep
from torchdoctor.rules.dropped_result import DroppedResult
from torchdoctor.rules.softmax_of_one import SoftmaxOfOne
from torchdoctor.rules.stacked_linears import StackedLinears
from torchdoctor.source import mentions
from torchdoctor.worker.analyses.attention import FUSED, PRODUCTS
from torchdoctor.worker.analyses.bench import Bench
from torchdoctor.worker.analyses.recording import (
    CASTS,
    LINEAR,
    READS,
    VIEWS,
    Node,
    Recording,
)
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.tracing import layers

_NOT_A_RESULT = CASTS | READS | {"getitem", "detach", "data", "grad", "copy", "backward"}
_POINTWISE = {"tanh", "relu", "leaky_relu", "sigmoid", "gelu", "mul", "div", "add", "masked_fill", "dropout"}


@comparison(passes=0, feeds={"dropped-result", "softmax-of-one", "stacked-linears", "zero-gradient"})
def wiring(bench: Bench) -> Iterator[Observation]:
    train, seen = bench.train, set()
    owners = {child: owner for owner in bench.model.modules() for child in owner.children()}
    for node in train.nodes:
        if node.is_own and node.value is not None and (place := (node.site, node.name, node.origin.module)) not in seen:
            seen.add(place)
            if _is_dropped(node, train):
                yield DroppedResult(node.describe())
            if node.name in ("softmax", "log_softmax") and node in train.live and _is_of_one(node):
                layer = _makes_one_score(node)
                yield SoftmaxOfOne(node.describe(), layer.describe(), tuple(node.value.shape)) if layer else LoneStep()
            if node.name == "linear" and node.sources and node in train.live:
                yield from _stacked(node, train, owners)


def _is_dropped(node: Node, recording: Recording) -> bool:
    """A statement that is nothing but this call."""
    if node.users or node.in_place or node in recording.live or node.name in _NOT_A_RESULT or not node.sources:
        return False
    module = node.origin.module
    if "out" in node.call.kwargs or not (node.origin.direct or (module and layers.is_builtin(module))):
        return False
    if (
        any(isinstance(tensor, nn.Parameter) for tensor in node.ins)
        or node.name.endswith("_norm")
        or not (at := node.describe().at)
    ):
        return False  # a layer may be run for its statistics, and if not its weights are seen to be unused
    statement = next(iter(mentions.statements_around(at)[-1:]), None)
    return isinstance(statement, ast.Expr) and mentions.node_at(at) in (statement, statement.value) and bool(at.column)


def _is_of_one(softmax: Node) -> bool:
    along = softmax.call.argument(1, "dim")
    return isinstance(along, int) and softmax.value.shape[along] == 1 and softmax.makers[0] is not None


def _makes_one_score(softmax: Node) -> Node | None:
    """The layer with one output, if that is the axis. A sequence of one step is no fault."""
    assert softmax.makers[0]
    layer = softmax.makers[0].first_through(VIEWS | _POINTWISE)
    if layer.name not in LINEAR or layer.value is None or not isinstance(weight := layer.ins[1], nn.Parameter):
        return None
    is_single = weight.shape[-1 if layer.name in ("matmul", "mm") else 0] == 1
    return layer if is_single and layer.value.shape[1:].count(1) == 1 else None


def _stacked(first: Node, recording: Recording, owners: dict[nn.Module, nn.Module]) -> Iterator[StackedLinears]:
    last = first
    while len(last.users) == 1 and last not in recording.returned and (last is first or last.name == "dropout"):
        last = last.users[0]
    one: Any = first.origin.module
    other: Any = last.origin.module
    if last is first or last.name != "linear" or not isinstance(one, nn.Linear) or not isinstance(other, nn.Linear):
        return
    is_projection = first.makers[0] and first.makers[0].first_through(VIEWS).name in FUSED | PRODUCTS
    both_learn = one.weight.requires_grad and other.weight.requires_grad and not layers.is_loaded(one)
    sizes = one.in_features, one.out_features, other.out_features
    # A narrower middle is a low-rank factorisation.
    if (
        one is not other
        and owners.get(one) is owners.get(other)
        and both_learn
        and not is_projection
        and sizes[1] > min(sizes[::2])
    ):
        yield StackedLinears(first.describe(), last.describe(), sizes)
