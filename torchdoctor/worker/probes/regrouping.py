"""A reshape that keeps a size as an axis, and fills that axis with other elements."""

import itertools
import operator
from collections.abc import Iterator

from torchdoctor.records.common import Observation
from torchdoctor.rules.scrambled_axes import Scrambled
from torchdoctor.worker.analyses import sequences
from torchdoctor.worker.analyses.bench import Bench, shared
from torchdoctor.worker.analyses.comparing import (
    twin_of,
)
from torchdoctor.worker.analyses.recording import (
    REGROUPS,
    VIEWS,
    Node,
    Recording,
)
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.subject import axes

_PER_CHANNEL = {"contiguous", "relu", "sigmoid", "tanh", "batch_norm", "dropout"}


@comparison(passes=2, feeds={"scrambled-axes"})
def regrouping(bench: Bench) -> Iterator[Observation]:
    reshapes = (node for node in bench.base.named(REGROUPS) if node.is_own and node.sources and node in bench.base.live)
    suspects = {node.site: node for node in reshapes if node.value is not None and _may_move_an_axis(node, bench)}
    for node in suspects.values():
        # Equal sizes may be chance. Each resizing that reaches this call must keep them equal, and moved.
        twins = [
            twin for other in _resized(bench) if (twin := twin_of(node, other)) and twin.value.shape != node.value.shape
        ]
        twins = [twin for twin in twins if _keeps_the_first(twin) or not _keeps_the_first(node)]
        moves = [_moves(each) for each in (node, *twins)]
        kept = set.intersection(*(_equal_axes(each) for each in (node, *twins))) & set().union(*moves)
        if not twins or _is_a_shift(node) or _is_flattened_next(node):
            continue
        if kept:
            clearest = max((node, *twins), key=lambda each: bool(_moves(each) & kept))
            source, _ = min(_moves(clearest) & kept)
            shapes = tuple(clearest.ins[0].shape), tuple(clearest.value.shape)
            yield Scrambled(node.describe(), *shapes, shapes[0][source])
        elif _cuts_across_channels(node, twins):
            yield Scrambled(node.describe(), tuple(node.ins[0].shape), tuple(node.value.shape), None)


@shared
def _resized(bench: Bench) -> list[Recording]:
    """A pass that fails is good as far as it got."""
    found = [
        bench.other_batch,
        *(sequences.shorter(bench, axis) for axis in sequences.axes_of_steps(bench) if axis.number),
    ]
    if sides := axes.sides_of(bench.inputs):
        others = [(*sides[:-1], sides[-1] // 2 or 2), *[tuple(side + 1 for side in sides)] * bench.is_small]
        found += [bench.record(axes.with_sides(bench.inputs, other)) for other in others]
    return list(filter(None, found))


def _keeps_the_first(node: Node) -> bool:
    """`reshape(-1, 28, 28)` makes up another batch from an image of another size, which it was never meant to get."""
    return not node.value.dim() or node.value.shape[0] in node.ins[0].shape


def _may_move_an_axis(node: Node, bench: Bench) -> bool:
    """Where sizes are equal, `[B, 64, 64]` to `[B, 64, 64]` may hide one."""
    if bench.is_guessed and not node.is_weighted:
        return False  # the input may be laid out otherwise than was guessed
    sizes = ([size for size in tensor.shape if size > 1] for tensor in (node.ins[0], node.value))
    is_ambiguous = any(len(set(each)) < len(each) for each in sizes) and len(_equal_axes(node)) > 1
    return (
        bool(_moves(node))
        or _takes_last_from_channels(node)
        or (is_ambiguous and node.value.dim() > 2 and bench.is_small)
    )


def _takes_last_from_channels(node: Node) -> bool:
    """`[B, anchors * classes, H, W]` to `[B, -1, classes]`, straight from a convolution."""
    before, after = node.ins[0].shape, node.value.shape
    if len(before) < 3 or len(after) < 3 or before[0] != after[0] or after[-1] < 2 or before[1] % after[-1]:
        return False
    return bool(node.makers[0] and node.makers[0].first_through(_PER_CHANNEL).name.startswith("conv"))


def _cuts_across_channels(node: Node, twins: list[Node]) -> bool:
    """Its last axis keeps its size as the image changes, and does not divide a channel's elements."""
    resized = [twin for twin in twins if twin.ins[0].shape[2:] != node.ins[0].shape[2:]]
    size = node.value.shape[-1]
    is_fixed = bool(resized) and all(twin.value.shape[-1] == size for twin in resized)
    return (
        _takes_last_from_channels(node)
        and is_fixed
        and any(n.ins[0].shape[2:].numel() % size for n in (node, *resized))
    )


def _equal_axes(node: Node) -> set[tuple[int, int]]:
    pairs = itertools.product(enumerate(node.ins[0].shape), enumerate(node.value.shape))
    return {(source, target) for (source, size), (target, other) in pairs if size == other > 1}


def _moves(node: Node) -> set[tuple[int, int]]:
    """Axes of one size on both sides, in a stretch that is neither a plain merge nor a plain split."""
    before, after = ([1, *itertools.accumulate(t.shape, operator.mul)] for t in (node.ins[0], node.value))
    common = sorted(set(before) & set(after))

    def stretch(bounds: list[int], axis: int) -> tuple[int, int] | None:
        low, high = max(c for c in common if c <= bounds[axis]), min(c for c in common if c >= bounds[axis + 1])
        return (low, high) if any(low < bound < high for bound in bounds) else None

    if not node.value.numel() or before[-1] != after[-1]:
        return set()
    return {
        (source, target)
        for source, target in _equal_axes(node)
        if before[source] != after[target]
        and stretch(before, source)
        and stretch(before, source) == stretch(after, target)
    }


def _is_a_shift(node: Node) -> bool:
    """Relative attention pads its scores and reads them askew."""
    return bool(
        node.makers[0]
        and node.makers[0].first_through(VIEWS).name in ("cat", "pad")
        and any(u.name == "getitem" for u in node.users)
    )


def _is_flattened_next(node: Node) -> bool:
    """Then the order of the elements is all that counts, and that has not changed."""
    return bool(node.users) and all(user.name in REGROUPS for user in node.users)
