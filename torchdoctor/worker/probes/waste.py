"""Work that a GPU would do at once, or once only. Costs are counted and not timed, so that they hold on any machine."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import torch

from torchdoctor.records.common import Observation
from torchdoctor.rules.manual_attention import ManualAttention
from torchdoctor.rules.python_loop import PythonLoop
from torchdoctor.rules.rebuilt_constant import RebuiltConstant
from torchdoctor.worker.analyses import attributes, sequences
from torchdoctor.worker.analyses.attention import PRODUCTS, attentions, by_hand
from torchdoctor.worker.analyses.bench import Bench
from torchdoctor.worker.analyses.recording import (
    READS,
    VIEWS,
    Node,
    reach,
)
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.subject import axes
from torchdoctor.worker.tracing.storages import facts

MIN_COPIED, MIN_WRITTEN = 1024, 3  # elements
_LITERALS = {"tensor", "as_tensor", "new_tensor"}
_GATHERING = VIEWS | {"getitem", "setitem", "select", "narrow", "add", "cat", "stack", "copy", "unbind"}


@comparison(passes=2, feeds={"python-loop", "rebuilt-constant", "manual-attention"})
def waste(bench: Bench) -> Iterator[Observation]:
    yield from _loops(bench)
    yield from _constants(bench)
    yield from _attention(bench)


def _loops(bench: Bench) -> Iterator[PythonLoop]:
    base, count = bench.base, axes.batch_of(bench.inputs) or 0
    most = max((node.key[-1] for node in base.nodes if node.is_own), default=0)
    resized = [(count, "sample", bench.other_batch)] if most >= count > 1 else []
    steps = (
        axis
        for axis in sequences.axes_of_steps(bench)
        if axis.number != bench.inputs.batch_axis and most >= axis.steps - 1
    )
    resized += [(axis.steps, "step", sequences.shorter(bench, axis)) for axis in steps]
    counts = Counter(node.site for node in base.nodes)
    for size, unit, other in resized:
        if not other or other.error:
            continue
        others = Counter(node.site for node in other.nodes)
        looping = {
            site for site, calls in counts.items() if site and calls >= size - 1 and others[site] not in (0, calls)
        }
        body = [
            node for node in base.nodes if node.site in looping and node.is_own and (node.sources or node.name in READS)
        ]
        syncs = [node for node in body if node.name in READS and node.sources]
        work = [node for node in body if node.name not in _GATHERING] or body
        if work and (syncs or not _is_a_recurrence(work)):
            yield PythonLoop((syncs or work)[0].describe(), unit, size, len(body), len(base.nodes), len(syncs))
            return


def _is_a_recurrence(work: list[Node]) -> bool:
    """Some call needs what the same call gave in an earlier round, as a running total does not."""
    lasts = {(node.site, node.origin.module): node for node in work if node.name not in _GATHERING}
    return any(
        earlier.key[:-1] == last.key[:-1] and earlier.key[-1] <= last.key[-1] / 2
        for last in list(lasts.values())[:8]
        for earlier in reach(last.parents)
    )


def _constants(bench: Bench) -> Iterator[RebuiltConstant]:
    moves = [
        node for node in bench.base.nodes if _moves(node) and not (node.sources or node.is_weighted or node.is_random)
    ]
    bench.restore()
    held = (
        {facts(t) for each in attributes.attributes_of(bench.model).values() for t in each.tensors} if moves else set()
    )
    for move in moves:
        if move.is_own and move.value is not None and move in bench.base.live:
            calls = reach([move])
            # Numbers that are written out count however few they are, unless they may have been read from the data.
            is_literal = calls[0].name in _LITERALS and not bench.base.named(READS)
            if move.value.numel() < (MIN_WRITTEN if is_literal else MIN_COPIED):
                continue
            has_a_device = any(
                node.call.kwargs.get("device")
                or node.name.startswith("new_")
                or node.name.endswith("_like")
                or _moves(node)
                for node in calls[:-1]
            )
            is_held = any(facts(tensor) in held for node in calls for tensor in node.ins if node.name != "new_tensor")
            if not (has_a_device or is_held) and (move.value != move.value.flatten()[0]).any():
                made = calls[0].describe() if len(calls) > 1 else None
                yield RebuiltConstant(
                    move.describe(), made, len(calls) - 1, move.value.numel() * move.value.element_size()
                )


def _moves(node: Node) -> bool:
    given = (*node.call.args[1:], *node.call.kwargs.values())
    is_made_there = node.name == "new_tensor" or (
        node.name in _LITERALS and not node.ins and node.call.kwargs.get("device")
    )
    return (
        bool(is_made_there)
        or node.name in ("cuda", "type_as")
        or (node.name == "to" and any(isinstance(each, torch.device | str | torch.Tensor) for each in given))
    )


def _attention(bench: Bench) -> Iterator[ManualAttention]:
    train, sizes = bench.train, defaultdict(list)
    for softmax in attentions(train):
        if softmax.is_own and softmax.name == "softmax" and softmax.value.shape[-1] > 1 and softmax in train.live:
            calls = by_hand(softmax)
            weights = [node for node in calls if node.position >= softmax.position]
            others = (user for node in weights for user in node.users if user not in weights)
            is_plain = all(
                node.name in VIEWS | {"softmax", "dropout"} and node not in train.returned for node in weights
            )
            if (
                is_plain
                and all(user.name in PRODUCTS for user in others)
                and softmax.call.argument(1, "dim") in (-1, softmax.value.dim() - 1)
            ):
                made = {facts(node.value): node.value.numel() * node.value.element_size() for node in calls}
                sizes[softmax.site].append((softmax, sum(made.values())))
    for found in sizes.values():
        first = found[0][0]
        yield ManualAttention(first.describe(), tuple(first.value.shape), len(found), sum(size for _, size in found))
