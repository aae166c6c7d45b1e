"""Whether attention is told the order of its tokens, and whether it is told along the right axis."""

from collections.abc import Iterator

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.rules.positions_by_sample import PositionsBySample
from torchdoctor.rules.positions_ignored import PositionsIgnored
from torchdoctor.worker.analyses import sequences
from torchdoctor.worker.analyses.attention import mixes_steps
from torchdoctor.worker.analyses.bench import Bench, with_values
from torchdoctor.worker.analyses.comparing import (
    OTHER_SHAPE,
    differ,
    is_masklike,
    outputs_differ,
    twin_of,
)
from torchdoctor.worker.analyses.recording import (
    LINEAR,
    RECURRENT,
    Node,
    Recording,
    is_plain,
    reach,
)
from torchdoctor.worker.analyses.sequences import Axis
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.tracing import holdings

_JOINING = {"add", "mul", "cat", "concat"}
_ORDERED = RECURRENT | {"conv1d", "cumsum", "roll", "pad", "unfold", "flip"}


@comparison(passes=3, feeds={"positions-ignored", "positions-by-sample"})
def positions(bench: Bench) -> Iterator[Observation]:
    live = [node for node in bench.base.nodes if node in bench.base.live and mixes_steps(node)]
    if not live or not bench.signals or not bench.is_steady:
        return
    tables = list(_tables(bench.base))
    if by_sample := _by_sample(bench, [(node, table) for node, table in tables if node.position < live[-1].position]):
        yield by_sample
    elif ignored := _ignored(bench, live, tables):
        yield ignored


def _tables(recording: Recording) -> Iterator[tuple[Node, torch.Tensor]]:
    """Where something that depends on no input, and is not one of a layer's weights, meets the data."""
    for node in recording.nodes:
        if node.sources and node.value is not None and node.name not in LINEAR and "norm" not in node.name:
            for tensor, maker in zip(node.ins, node.makers, strict=True):
                is_data = bool(maker.sources) if maker else recording.label_of(tensor) is not None
                is_weight = isinstance(tensor, nn.Parameter) and node.name not in _JOINING
                if not (is_data or is_weight or (maker and maker.is_random)) and tensor.dim() > 1 and is_plain(tensor):
                    yield node, tensor


def _varies(tensor: torch.Tensor, axis: int) -> bool:
    return tensor.shape[axis] > 1 and not torch.equal(tensor, tensor.narrow(axis, 0, 1).expand_as(tensor))


def _by_sample(bench: Bench, tables: list[tuple[Node, torch.Tensor]]) -> PositionsBySample | None:
    label, signal = next(iter(bench.signals.items()))
    for number in range(2 if 1 < signal.dim() <= 3 else 1):
        count = signal.shape[number]
        suspects = [
            (node, table)
            for node, table in tables
            if node.name in _JOINING
            and node.is_own
            and table.dim() == node.value.dim() > 2
            and label in node.sources
            and any(
                size == count and _varies(table, axis) and table.shape[1 - axis] == 1
                for axis, size in enumerate(table.shape[:2])
            )
        ]
        if suspects and _depends_on_its_place(bench, Axis(label, number, count, signal.shape[1 - number])):
            node, table = suspects[0]
            return PositionsBySample(node.describe(), tuple(table.shape), tuple(node.value.shape))
    return None


def _depends_on_its_place(bench: Bench, axis: Axis) -> bool:
    """The slices along this axis are kept apart, as samples are, and yet the last gives another result alone."""
    head, last = bench.base.head, axis.steps - 1
    assert head
    places = sequences.places_of(bench, axis, head)
    if len(places) != 1 or head.value.shape[places[0]] != axis.steps:
        return False
    timeline = sequences.Timeline(bench, axis, head, places[0], is_output=True)
    for step in 0, last:
        after = bench.attempt(timeline.with_steps_changed(bench.inputs, step, step + 1))
        if not after or timeline.changed_steps(bench.base, after) != [each == step for each in range(axis.steps)]:
            return False
    moved = bench.attempt(sequences.cut(bench.inputs, axis, 1, axis.steps))
    twin = twin_of(head, moved)
    return twin is not None and differ(head.value.narrow(places[0], 1, last), twin.value, OTHER_SHAPE)


def _ignored(bench: Bench, mixers: list[Node], tables: list[tuple[Node, torch.Tensor]]) -> PositionsIgnored | None:
    base, (label, signal) = bench.base, next(iter(bench.signals.items()))
    first = mixers[0]
    if (
        not first.is_own
        or first.name in RECURRENT
        or any(node.name in _ORDERED and node in base.live for node in base.nodes)
    ):
        return None
    tokens = (
        first.value.shape[-1] if first.name == "softmax" else first.ins[1].shape[0 if "multi" in first.name else -2]
    )
    if any(
        _varies(table, axis)
        for node, table in tables
        for axis, size in enumerate(table.shape[:-1])
        if tokens - 2 <= size <= tokens and node in base.live
    ):
        return None
    stem = next((node for node in base.named({"conv2d"}) if label in node.sources), None)
    patch = (
        stem.ins[1].shape[-1]
        if stem and tuple(stem.ins[1].shape[2:]) == tuple(stem.call.argument(3, "stride", ()) or ())
        else 0
    )
    if signal.dim() == 4 and patch > 1 and signal.shape[3] > patch:
        swapped, order = with_values(bench.inputs, {label: signal.detach().roll(patch, 3)}), None
    elif signal.dim() <= 3 and tokens - 2 <= signal.shape[1] <= tokens and signal.shape[1] > 3:
        order = torch.tensor([0, 2, 1, *range(3, signal.shape[1])])
        alike = {name: t.detach()[:, order] for name, t in bench.signals.items() if t.shape[:2] == signal.shape[:2]}
        if len(alike) > 1 or torch.equal(alike[label], signal):
            return None  # another input may give the positions
        swapped = with_values(bench.inputs, alike)
    else:
        return None
    if (
        not base.head
        or not (twin := twin_of(base.head, bench.attempt(swapped)))
        or not _is_reordered(base.head.value, twin.value, order)
    ):
        return None
    if not bench.other or not outputs_differ(base, bench.other):
        return None
    return _why_order_matters(bench, first, tables, tokens, is_patches=order is None)


def _is_reordered(before: torch.Tensor, after: torch.Tensor, order: torch.Tensor | None) -> bool:
    if not differ(before, after, 3e-6):
        return True
    return (
        order is not None
        and before.dim() > 1
        and before.shape[1] == len(order)
        and not differ(before[:, order], after, 3e-6)
    )


def _why_order_matters(
    bench: Bench, first: Node, tables: list[tuple[Node, torch.Tensor]], tokens: int, is_patches: bool
) -> PositionsIgnored | None:
    base, signal = bench.base, next(iter(bench.signals.values()))
    earlier = [
        (node, table) for node, table in tables if node.position < first.position and node.name == "add" and node.is_own
    ]
    for node, table in earlier:
        if node not in base.live:
            return PositionsIgnored("dropped", node.describe())
        maker = base.maker_of(table)
        if maker and any(
            each.name in ("embedding", "getitem") for each in reach([maker])
        ):  # picked from a larger table
            return PositionsIgnored("constant", node.describe())
    for node in base.nodes:
        is_table = (
            not node.sources and node.value is not None and node.value.dim() > 1 and tokens in node.value.shape[:-1]
        )
        if (
            is_table
            and not node.users
            and node not in base.live
            and node.value.is_floating_point()
            and not is_masklike(node.value)
        ):
            return PositionsIgnored("dropped", node.describe())
    read = {id(tensor) for node in base.nodes for tensor in node.ins}
    held = (tensor for tensor in holdings.state_of(bench.model) if id(tensor) not in read)
    has_class_token = any(node.name == "cat" and node.position < first.position for node, _ in tables)
    if is_patches and (has_class_token or any(tokens in tensor.shape[:-1] for tensor in held)):
        return PositionsIgnored("patches", first.describe())
    if is_patches or not signal.is_floating_point():
        return PositionsIgnored("bag" if is_patches else "ids", first.describe())
    return None
