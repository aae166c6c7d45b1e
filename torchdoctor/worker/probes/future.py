"""Change an input from some step on, in a model that means to look only backwards: the earlier outputs must hold."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchdoctor.records.common import Observation
from torchdoctor.records.proofs import Grid
from torchdoctor.rules.future_leak import FutureLeak
from torchdoctor.source import mentions
from torchdoctor.worker.analyses import masks, padding, sequences, targets
from torchdoctor.worker.analyses.attention import FUSED, PRODUCTS, attentions, by_hand, mixes_steps
from torchdoctor.worker.analyses.bench import Bench
from torchdoctor.worker.analyses.comparing import twin_of, wrong_chain
from torchdoctor.worker.analyses.recording import RECURRENT, Node, Recording, reach
from torchdoctor.worker.analyses.sequences import Axis, Timeline
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.tracing import layers, sites

GRID = 8


@dataclass(frozen=True)
class _Case:
    """One way of calling the model. It holds if it does under any one reading of its masks."""

    readings: list[Inputs]
    training: bool = False
    argument: str = ""  # an optional one, which makes the difference
    is_supplied: bool = False


@comparison(passes=6, feeds={"future-leak"})
def future(bench: Bench) -> Iterator[Observation]:
    leaks, is_causal = [], False
    has_attention = bool(attentions(bench.base))
    for axis in sequences.axes_of_steps(bench):
        if not (intent := _intent(bench, axis, has_attention)) or not bench.is_steady:
            continue
        timeline = sequences.timeline_of(bench, axis)
        if not timeline or not (timeline.is_output or intent.evidence == "mask"):
            continue
        outcomes = (_try(timeline, case, intent) for case in _cases(bench, axis))
        first = next(outcomes)
        leak = (
            next((each for each in (first, *outcomes) if isinstance(each, FutureLeak)), None)
            if first is True
            else first
        )
        if isinstance(leak, FutureLeak):
            leaks.append((not timeline.is_output, first is not True, leak))
        elif first:
            is_causal = True  # in an encoder-decoder, one such input accounts for the mask
            break
    if is_causal:
        yield bench.proved("causal")
    elif leaks:
        yield min(reversed(leaks), key=lambda found: found[:2])[2]


def _intent(bench: Bench, axis: Axis, has_attention: bool) -> FutureLeak | None:
    """What shows that the steps along this axis are not to see ahead."""
    recordings = [bench.base, bench.train]
    if any(node.name == "flip" and axis.label in node.sources for node in bench.base.nodes):
        return None  # it reads the sequence from both ends
    for recording in recordings:
        if loss := targets.shifts_in(recording, bench.tensors[axis.label], axis).get(1):
            return FutureLeak("targets", loss.describe().at)
    held = masks.held_triangles(bench.model, axis.steps - 1) if has_attention else []
    if held and axis.number == 1:
        recordings += [recording for _, recording in padding.with_optional_masks(bench, axis)]
    found = [masks.causal_masks(recording, not bench.is_guessed) for recording in recordings]
    for each in found:
        fits = axis.steps in each.sizes or (axis.number == 1 and any(size >= axis.steps - 1 for size in each.sizes))
        if fits and (each.applied or (each.is_idle and has_attention)) and not each.goes_both_ways:
            return FutureLeak("mask" if each.applied else "idle mask", (each.made or each.applied)[0].describe().at)
    if held and axis.number == 1 and not any(each.made or each.applied or each.has_other_use for each in found):
        owner, name = held[0]
        is_read = mentions.is_attribute_read(bench.subject.files, name, type(owner), tensors_have_it=False)
        return FutureLeak(
            "optional mask" if is_read else "idle mask", sites.span_of(layers.site_of_attribute(owner, name))
        )
    for conv, padded in masks.one_sided_padding(bench.base):
        if axis.label in conv.sources and conv.value.dim() - 1 in sequences.places_of(bench, axis, conv):
            return FutureLeak("convolution", padded.describe().at)
    return None


def _cases(bench: Bench, axis: Axis) -> Iterator[_Case]:
    """With no padding: a row of scores that is wholly masked attends to everything, and harms nothing."""

    def unpadded(inputs: Inputs, recording: Recording, is_known: bool) -> list[Inputs]:
        found = padding.padding_of(inputs, recording, axis)
        if not (found.masks or found.lengths or found.tested is not None):
            return [inputs]
        return [each.laid_out(inputs, slice(None)) for each in padding.readings(found, inputs)][: 1 if is_known else 2]

    plain = unpadded(bench.inputs, bench.base, not bench.is_guessed)
    yield _Case(plain)
    if [node.key for node in bench.base.nodes] != [node.key for node in bench.train.nodes] or _modes_differ(bench):
        yield _Case(plain, training=True)
    for inputs, recording in padding.with_optional_masks(bench, axis):
        yield _Case(unpadded(inputs, recording, False), argument=inputs.arguments[-1].name, is_supplied=True)
    optional = signatures.signature_of(bench.model.forward).parameters
    for mask in padding.padding_of(bench.inputs, bench.base, axis).masks:
        if mask.label in optional and optional[mask.label].default is None:
            yield _Case([padding.with_argument(each, mask.label, None) for each in plain], argument=mask.label)


def _modes_differ(bench: Bench) -> bool:
    """In more than their dropout."""

    def settings(node: Node) -> list[object]:
        given = (*node.call.args, *node.call.kwargs.values())
        return [len(node.ins), *(each for each in given if isinstance(each, int))]

    pairs = zip(bench.base.nodes, bench.train.nodes, strict=True)
    return any(settings(one) != settings(other) for one, other in pairs if "dropout" not in one.name)


def _try(timeline: Timeline, case: _Case, intent: FutureLeak) -> FutureLeak | bool:
    """True if it is causal, and False if that cannot be told."""
    bench, steps, leak = timeline.bench, timeline.axis.steps, None
    for inputs in case.readings:
        is_shared = inputs is bench.inputs
        before = (bench.train if case.training else bench.base) if is_shared else bench.attempt(inputs, case.training)
        if before is None:
            continue
        leaking = []
        # A prefix may look both ways, and the last step may be only a target.
        for step in steps // 2, steps - 2:
            after = bench.attempt(timeline.with_steps_changed(inputs, step), case.training)
            first = timeline.first_reached(before, after) if after and _draws_alike(before, after) else None
            if first is not None and first >= step and (case.training or timeline.looks_back(inputs, before)):
                return True
            if after is None or first is None or first >= step:
                break
            leaking.append((step, after))
        else:
            leak = leak or (inputs, before, *leaking[0])
    return _described(timeline, case, intent, *leak) if leak else False


def _draws_alike(one: Recording, other: Recording) -> bool:
    """Experts that are sent other tokens draw other dropout."""
    shapes = (
        [node.value.shape for node in each.nodes if node.draws and node.value is not None] for each in (one, other)
    )
    return next(shapes) == next(shapes)


def _described(
    timeline: Timeline, case: _Case, intent: FutureLeak, inputs: Inputs, before: Recording, step: int, after: Recording
) -> FutureLeak | bool:
    bench, axis, start = timeline.bench, timeline.axis, timeline.node_in(before)
    assert start

    def is_wrong(node: Node, twin: Node) -> bool | None:
        holds = sequences.holds_before(bench, axis, step, node, twin)
        return None if holds is None else not holds

    chain = wrong_chain(start, after, is_wrong)
    first, applied = chain[0], masks.causal_masks(before, not bench.is_guessed).applied
    blamed, how = _cause(first, applied, before)
    if not timeline.is_output and not (blamed in applied or (how == "attention" and not applied)):
        return False
    clean = [node for node in reach([start]) if (twin := twin_of(node, after)) and is_wrong(node, twin) is False]
    return replace(
        intent,
        first=blamed.describe(),
        how=how,
        grid=_grid(timeline, inputs, before, case.training),
        in_training=case.training,
        in_eval=not case.training and _holds_in_training(timeline, inputs),
        argument=case.argument,
        is_supplied=case.is_supplied,
        has_encoder=first not in applied and _has_encoder(chain, clean, axis),
    )


def _holds_in_training(timeline: Timeline, inputs: Inputs) -> bool:
    step = timeline.axis.steps // 2
    before, after = (timeline.bench.attempt(each, True) for each in (inputs, timeline.with_steps_changed(inputs, step)))
    return bool(before and after and (timeline.first_reached(before, after) or 0) >= step)


def _cause(first: Node, applied: list[Node], recording: Recording) -> tuple[Node, str]:
    weighing = (
        [node for node in reach([first]) if node.name == "softmax"][-1:] if first.name in PRODUCTS | {"softmax"} else []
    )
    if weighing and (around := by_hand(softmax := weighing[0])):
        mine = [node for node in applied if node in around or set(node.parents) & set(around)]
        if mine and not mine[0].users and not mine[0].in_place:
            return mine[0], "dropped"
        if mine and mine[0].position > softmax.position:
            return mine[0], "late"
        if mine and (softmax.ins[0] > -1e3).triu(1).any():
            return mine[0], "misapplied"
        return softmax, "softmax" if mine else "attention"
    if first.name in FUSED:
        return first, "misapplied" if first in applied else "attention"
    if first.name == "conv1d":
        sided = (padded for conv, padded in masks.one_sided_padding(recording) if conv is first)
        return next(sided, first), "convolution"
    if first.name in RECURRENT:
        return first, "recurrence"
    return first, "batch norm" if first.name == "batch_norm" else "norm" if "norm" in first.name else "other"


def _has_encoder(chain: list[Node], clean: list[Node], axis: Axis) -> bool:
    """A branch reads the whole sequence, and hands what it has made of it to one that looks only backwards."""
    wrong = set(chain)
    decodes = any(mixes_steps(node) and axis.label in node.sources for node in clean)
    is_a_state = any(
        node.name in RECURRENT and wrong & set(node.makers[1:]) and node.makers[0] not in wrong for node in chain
    )
    is_sampled = any(
        not parent.sources and parent.draws and "rand" in parent.name for node in chain for parent in node.parents
    )
    read = set(reach(chain[:1]))
    is_apart = decodes and any(mixes_steps(node) and node not in read for node in clean)
    return is_a_state or is_sampled or (is_apart and any(map(mixes_steps, chain)))


def _grid(timeline: Timeline, inputs: Inputs, before: Recording, training: bool) -> Grid:
    size, columns = min(GRID, timeline.axis.steps), []
    for step in range(size):
        after = timeline.bench.attempt(timeline.with_steps_changed(inputs, step, step + 1), training)
        columns.append([*(timeline.changed_steps(before, after) if after else ()), *[False] * size][:size])
    return Grid(timeline.axis.label, tuple(zip(*columns, strict=True)))
