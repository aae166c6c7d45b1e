"""How a change of input grows or fades from layer to layer, at the start of training."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.rules.signal_gain import Gain
from torchdoctor.worker.analyses.bench import Bench
from torchdoctor.worker.analyses.comparing import (
    twin_of,
)
from torchdoctor.worker.analyses.recording import (
    LINEAR,
    Node,
    Recording,
    initialised_at,
    reach,
)
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.tracing import layers

FADED, GROWN = 1e-5, 1e3
MIN_LAYERS = 3


@comparison(passes=0, feeds={"signal-gain"})
def depth(bench: Bench) -> Iterator[Observation]:
    if any(map(layers.is_loaded, bench.model.modules())) or not bench.other or not _gain(bench.base, bench.other):
        return
    with bench.as_built():  # the noise in what was zero may be the cause
        one, other = (bench.attempt(inputs, training=True) for inputs in (bench.inputs, bench.other_inputs))
    if one and other and (found := _gain(one, other)):
        yield found


def _rms(tensor: torch.Tensor) -> float:
    return float(tensor.double().square().mean().sqrt())


def _gain(one: Recording, other: Recording) -> Gain | None:
    head = one.head
    if (
        not head
        or not (twin := twin_of(head, other))
        or twin.value.shape != head.value.shape
        or head.value.is_complex()
    ):
        return None
    change = _rms(head.value - twin.value)
    if change > FADED and _rms(head.value) < GROWN:
        return None
    weighted = [
        node for node in reach([head]) if node.name in LINEAR and node.sources and isinstance(node.ins[1], nn.Parameter)
    ]
    twins = [
        (node, twin) for node in weighted if (twin := twin_of(node, other)) and twin.value.shape == node.value.shape
    ]
    changes = [_rms(node.value - twin.value) for node, twin in twins]
    if len(changes) <= MIN_LAYERS or not changes[0] or not all(node.ins[1].any() for node in weighted):
        return None  # a layer that starts at zero is meant to pass nothing yet
    gain, steps = changes[-1] / changes[0], [after / before for before, after in itertools.pairwise(changes) if before]
    fades = gain < FADED and change < FADED and sum(0 < step < 0.7 for step in steps) >= MIN_LAYERS
    grows = gain > GROWN and _rms(head.value) > GROWN and sum(step > 1.3 for step in steps) >= MIN_LAYERS
    if not (fades or grows):
        return None
    cause = _strongest(reach([head]), other, -1 if fades else 1)
    weight = next((tensor for tensor in cause.ins if isinstance(tensor, nn.Parameter)), None)
    return Gain(
        cause.describe(),
        None if weight is None else initialised_at(weight),
        tuple(each / changes[0] for each in changes),
    )


def _strongest(nodes: list[Node], other: Recording, direction: int) -> Node:
    """The first of the kind of call that, over all the layers, does most to shrink the change or to grow it."""
    twins = ((node, twin) for node in nodes if (twin := twin_of(node, other)) and twin.value.shape == node.value.shape)
    changes = {
        node: change
        for node, twin in twins
        if node.value.is_floating_point() and (change := _rms(node.value - twin.value))
    }
    effects: dict[str, float] = defaultdict(float)
    firsts: dict[str, Node] = {}
    for node, change in changes.items():
        if before := max((changes.get(parent, 0) for parent in node.parents), default=0):
            effects[node.name] += direction * math.log(change / before)
            if direction * (change - before) > 0:
                firsts.setdefault(node.name, node)
    return firsts[max(firsts, key=effects.__getitem__)]
