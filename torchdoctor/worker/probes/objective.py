"""Hold each loss against what it is given: the range of the prediction, the targets, and the inputs."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy
import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.rules.first_loss import FirstLoss
from torchdoctor.rules.label_shift import LabelShift
from torchdoctor.rules.target_in_input import TargetInInput
from torchdoctor.rules.unreachable_target import Unreachable
from torchdoctor.worker.analyses import sequences, targets
from torchdoctor.worker.analyses.bench import Bench, labelled, with_values
from torchdoctor.worker.analyses.comparing import (
    differ,
    shaken,
    twin_of,
)
from torchdoctor.worker.analyses.recording import (
    LINEAR,
    VIEWS,
    Node,
    initialised_at,
    reach,
)
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.storages import facts

RANGES = {"sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0), "relu6": (0.0, 6.0), "softmax": (0.0, 1.0)}
RANGES |= dict.fromkeys(("relu", "softplus", "exp", "abs"), (0.0, math.inf))
REGRESSIONS = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
OF_LOGITS = {"cross_entropy", "binary_cross_entropy_with_logits"}
OUTSIDE = 0.05  # of the targets
WIDE_ENOUGH = 8  # for logits
MAX_COLUMNS = 64
_JOINING = ("cat", "stack", "column_stack", "hstack")


@comparison(passes=3, feeds={"unreachable-target", "label-shift", "target-in-input", "first-loss"})
def objective(bench: Bench) -> Iterator[Observation]:
    for loss in bench.train.losses:
        yield from _out_of_range(bench, loss)
    if bench.train.losses:
        yield from _far_from_chance(bench)
    if bench.base.losses and not bench.is_guessed and bench.is_steady:
        yield from _shifted(bench)
        yield from _given_away(bench, bench.base.losses[0])


def _out_of_range(bench: Bench, loss: Node) -> Iterator[Unreachable]:
    assert loss.makers[0]
    last, steps = loss.makers[0].first_through(VIEWS | {"getitem"}), []
    while (
        last.name in ("mul", "add")
        and len(last.ins) == 1
        and last.makers[0]
        and isinstance(last.call.argument(1, "other"), int | float)
    ):
        steps.append((last.name, last.call.argument(1, "other")))
        last = last.makers[0].first_through(VIEWS | {"getitem"})
    if last.name not in RANGES or not last.is_own:
        return
    low, high = RANGES[last.name]
    for name, number in reversed(steps):
        low, high = sorted(bound * number if name == "mul" else bound + number for bound in (low, high))
    found = Unreachable(last.describe(), loss.describe(), low, high)
    if loss.name in OF_LOGITS and last.name in ("tanh", "relu", "relu6") and (high - low < WIDE_ENOUGH or low == 0):
        yield found
    elif loss.name in REGRESSIONS and not bench.is_guessed and not (loss.makers[1] and loss.makers[1].is_weighted):
        target = targets.target_of(loss).float()
        margin = 0.02 * min(high - low, float(target.abs().max()))
        if (share := float(((target < low - margin) | (target > high + margin)).float().mean())) > OUTSIDE:
            extremes = float(target.min()), float(target.max())
            yield replace(
                found, share=share, targets=extremes, is_noise=bool(bench.subject.build) and _is_noise(bench, loss)
            )


def _is_noise(bench: Bench, loss: Node) -> bool:
    """A file that only tries its shapes makes its data with `randn`."""
    roots = [
        t
        for node in (reach([loss.makers[1]]) if loss.makers[1] else ())
        for t, m in zip(node.ins, node.makers, strict=True)
        if not m
    ]
    given = labelled(bench.subject.given)
    originals = (given.get(bench.train.label_of(root) or "", root) for root in roots or loss.ins[1:2])
    return any(getattr(facts(tensor).filled, "name", "").startswith("randn") for tensor in originals)


def _far_from_chance(bench: Bench) -> Iterator[FirstLoss]:
    if any(map(layers.is_loaded, bench.model.modules())) or not _excess(bench.train.losses[0]):
        return
    with bench.as_built():
        first = bench.record(training=True)
    if not first.error and first.losses and (excess := _excess(loss := first.losses[0])):
        assert loss.makers[0]
        layer = next((node for node in reversed(reach([loss.makers[0]])) if node.name in LINEAR), loss)
        weights = (tensor for node in (layer, *filter(None, layer.makers[1:])) for tensor in node.ins)
        weight = next((tensor for tensor in weights if isinstance(tensor, nn.Parameter)), None)
        is_tied = any(node.ins[1] is weight for node in first.named({"embedding"}))
        scaled = loss.makers[0].first_through(VIEWS | {"getitem", "log_softmax"})
        is_scaled = scaled.name in ("mul", "div")
        is_cosine = is_scaled and any(
            node.name in ("normalize", "norm", "cosine_similarity") for node in reach([scaled])
        )
        filled = None if is_scaled or is_tied or weight is None else initialised_at(weight)
        yield FirstLoss(
            loss.describe(), (scaled if is_scaled else layer).describe(), filled, *excess, is_tied, is_cosine
        )


def _excess(loss: Node) -> tuple[float, float] | None:
    """The mean loss and that of a guess, if they are far apart."""
    scores, target = loss.ins[0].detach().float().cpu(), targets.target_of(loss)
    if loss.name in ("cross_entropy", "nll_loss") and scores.dim() > 1 and not target.is_floating_point():
        ignored = loss.call.kwargs.get("ignore_index", -100)
        each = nn.functional.cross_entropy(scores, target.long(), ignore_index=ignored, reduction="none")[
            target != ignored
        ]
        chance = math.log(scores.shape[1])
    elif loss.name == "binary_cross_entropy_with_logits":
        each, chance = (
            nn.functional.binary_cross_entropy_with_logits(scores, target.float(), reduction="none"),
            math.log(2),
        )
    else:
        return None
    mean = float(each.mean())
    return (mean, chance) if max(4 * chance, chance + 8) < mean < math.inf else None


def _shifted(bench: Bench) -> Iterator[LabelShift]:
    for axis in sequences.axes_of_steps(bench):
        signal = bench.tensors[axis.label]
        shifts = {} if signal.is_floating_point() else targets.shifts_in(bench.base, signal, axis)
        if not shifts or not (timeline := sequences.timeline_of(bench, axis)) or not timeline.is_output:
            continue
        step = axis.steps // 2
        after = bench.attempt(timeline.with_steps_changed(bench.inputs, step))
        first = timeline.first_reached(bench.base, after) if after else None
        if first is None or first - step not in (0, 1) or not timeline.looks_back(bench.inputs, bench.base):
            continue
        ahead = {shift + first - step: loss for shift, loss in shifts.items()}  # the model may shift its own input
        if 1 not in ahead:  # beside which another may predict further on
            steps, loss = min(ahead.items())
            made = loss.makers[1].first_through(VIEWS) if loss.makers[1] else None
            yield LabelShift(loss.describe(), made.describe() if made else None, axis.label, steps)
        return


def _given_away(bench: Bench, loss: Node) -> Iterator[TargetInInput]:
    assert loss.makers[0]
    prediction, target = loss.makers[0], targets.target_of(loss)
    labels = loss.makers[1].sources if loss.makers[1] else {bench.base.label_of(loss.ins[1])}
    for label, tensor in bench.tensors.items():
        if label not in prediction.sources or not tensor.dim() or len(tensor) < 2:
            continue
        if label in labels and tensor.numel() == len(tensor) == target.numel() and len(prediction.sources) > 1:
            ways = (
                node for node in reach([prediction]) if label in node.sources and node.name in LINEAR | {"embedding"}
            )
            if entry := next(ways, None):
                first = next(
                    node
                    for node in reach([entry])
                    if label in node.sources and (node is entry or len(node.sources) > 1)
                )
                yield TargetInInput(label, None, first.describe(), loss.describe())
        elif columns := _columns_of(target, tensor):
            moved = tensor.detach().flatten(1).clone()
            moved[:, columns] = shaken(moved)[:, columns]
            other = bench.attempt(with_values(bench.inputs, {label: moved.view_as(tensor)}))
            twin = twin_of(head, other) if (head := bench.base.head) else None
            if head and twin and differ(head.value, twin.value) and not _is_next_step(bench, loss):
                entry = next(node for node in reach([prediction]) if label in node.sources and node.is_weighted)
                place = tuple(int(index) for index in numpy.unravel_index(columns[0], tensor.shape[1:]))
                taken = loss.makers[1].first_through(VIEWS) if loss.makers[1] else None
                made = facts(labelled(bench.subject.given)[label]).filled
                is_joined = made is not None and made.site is not None and made.name in _JOINING
                blamed = entry.origin if loss.origin.in_forward else made if made and is_joined else loss.origin
                is_drawn = not loss.origin.in_forward and made is not None and made.name.startswith("rand")
                yield TargetInInput(label, place, blamed.describe(), (taken or loss).describe(), is_drawn)


def _columns_of(target: torch.Tensor, given: torch.Tensor) -> list[int]:
    """Where each of the target's columns is in the input, to the last digit. All of it would be an autoencoder's."""
    if (
        not (target.is_floating_point() and given.is_floating_point())
        or given.dim() < 2
        or target.shape[:1] != given.shape[:1]
    ):
        return []
    wanted, columns = target.reshape(len(given), -1), given.detach().flatten(1)
    if wanted.shape[1] > min(MAX_COLUMNS, columns.shape[1] // 2) or torch.equal(wanted, wanted.round()):
        return []
    matches = (columns[:, None] == wanted[:, :, None]).all(0)
    return matches.float().argmax(1).tolist() if matches.any(1).all() and (wanted != wanted[:1]).any() else []


def _is_next_step(bench: Bench, loss: Node) -> bool:
    """Then all but the last target are inputs, and what counts is that none is seen too soon."""
    return any(targets.shift_of(loss, bench.tensors[axis.label], axis) for axis in sequences.axes_of_steps(bench))
