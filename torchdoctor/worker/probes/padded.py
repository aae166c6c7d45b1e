"""A padded sequence against the same one cut short."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from torchdoctor.records.common import Observation
from torchdoctor.rules.padding_leak import PaddingLeak
from torchdoctor.worker.analyses import padding, sequences
from torchdoctor.worker.analyses.attention import FUSED, attentions, mixes_steps
from torchdoctor.worker.analyses.bench import Bench, labelled, with_values
from torchdoctor.worker.analyses.comparing import OTHER_SHAPE, differ, distance, shaken, twin_of, wrong_chain
from torchdoctor.worker.analyses.padding import Padding
from torchdoctor.worker.analyses.recording import Node, Recording
from torchdoctor.worker.analyses.sequences import Axis
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.subject.inputs import Inputs

MAX_EXTRA = 8  # places that a model adds to the steps, for a class token or a convolution's margin


@comparison(passes=2, feeds={"padding-leak"})
def padded(bench: Bench) -> Iterator[Observation]:
    tried: set[str] = set()
    outcomes = []
    for axis in sequences.axes_of_steps(bench):
        if axis.label in tried:
            continue
        calls = [(bench.inputs, bench.base)]
        found = padding.padding_of(*calls[0], axis)
        is_likely = axis.number == 1 - (bench.inputs.batch_axis or 0)
        if not (found.masks or found.lengths) and is_likely and any(map(mixes_steps, bench.base.nodes)):
            calls = padding.with_optional_masks(bench, axis)[:1] or calls
        inputs, recording = calls[0]
        found = padding.padding_of(inputs, recording, axis)
        is_told = found.masks or found.lengths or found.tested is not None or found.declared is not None
        if is_told and bench.is_steady and (outcome := _try(bench, inputs, found)) is not None:
            tried.add(axis.label)
            outcomes.append(outcome)
    leaks = [outcome for outcome in outcomes if isinstance(outcome, PaddingLeak)]
    yield from leaks
    if outcomes and not leaks:
        yield bench.proved("ignores-padding")


def _try(bench: Bench, inputs: Inputs, found: Padding) -> PaddingLeak | bool | None:
    """It is enough that one reading of the masks, and of which input each belongs to, has the padding ignored."""
    axis, leak = found.axis, None
    alone = [replace(found, masks=[mask], lengths=[]) for mask in found.masks]
    alone += [replace(found, masks=[], lengths=[label]) for label in found.lengths]
    is_shared = sum(axis.steps in tensor.shape for tensor in bench.signals.values()) > 1 or len(alone) > 1
    for pairing in found, *(alone if len(alone) > 1 else ()):
        for reading in padding.readings(pairing, inputs):
            own = {axis.label, *reading.lengths, *(mask.label for mask in reading.masks)}
            for only in (own, None) if is_shared else (None,):
                outcome = _compare(bench, inputs, reading, only)
                if outcome is True:
                    return True
                leak = leak or outcome
    return leak


def _compare(bench: Bench, inputs: Inputs, found: Padding, only: set[str] | None) -> PaddingLeak | bool | None:
    axis = found.axis
    pads = max(axis.steps // 3, 2)
    is_left = any(mask.side == "left" for mask in found.masks)
    real = slice(pads, None) if is_left else slice(axis.steps - pads)
    long_inputs = found.laid_out(inputs, real)
    counts = {label: t for label, t in labelled(long_inputs).items() if sequences.could_be_lengths(t, axis)}
    # Whatever they are, the cut will clamp them.
    long_inputs = with_values(long_inputs, {label: t.clamp(max=axis.steps - pads) for label, t in counts.items()})
    if not (long := bench.attempt(long_inputs)) or not long.head or not long.head.value.isfinite().any():
        return None
    # Padding on the left moves the positions, which a model may count from the start.
    short = None if is_left else bench.attempt(sequences.cut(long_inputs, axis, 0, axis.steps - pads, only))
    if short is None:
        return _with_other_pads(bench, long_inputs, long, found, real, pads)
    if (
        not short.head
        or not (twin := twin_of(short.head, long))
        or (parts := _real_parts(short.head, twin, axis, pads)) is None
    ):
        return None
    if not differ(*parts, OTHER_SHAPE):
        return _has_steps(bench, axis, short.head.value.shape != twin.value.shape) or None

    def is_wrong(node: Node, twin: Node) -> bool | None:
        return None if (parts := _real_parts(node, twin, axis, pads)) is None else differ(*parts, OTHER_SHAPE / 10)

    return _leak(wrong_chain(short.head, long, is_wrong)[0], found, pads, distance(*parts))


def _real_parts(short: Node, long: Node, axis: Axis, pads: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    pairs = list(zip(short.value.shape, long.value.shape, strict=True))
    if any(few > many or (few < many and many - few != pads and many > axis.steps + MAX_EXTRA) for few, many in pairs):
        return None  # the steps are folded into another axis
    return short.value, long.value[tuple(slice(few) for few, _ in pairs)]


def _has_steps(bench: Bench, axis: Axis, is_kept: bool) -> bool:
    """Samples that are cut off change nothing either."""
    if not is_kept or bench.inputs.batch_evidence or axis.number:
        return True
    timeline = sequences.timeline_of(bench, axis)
    return timeline is not None and timeline.looks_back(bench.inputs, bench.base)


def _with_other_pads(
    bench: Bench, inputs: Inputs, before: Recording, found: Padding, real: slice, pads: int
) -> PaddingLeak | bool | None:
    """For a model that takes one length only. It may count on the pads' value, except where it attends."""
    axis, head = found.axis, before.head
    if not (found.masks or found.lengths) or found.tested is not None or not head:
        return None
    signal = labelled(inputs)[axis.label].detach()
    other = shaken(signal).clone()
    other.movedim(axis.number, 0)[real] = signal.movedim(axis.number, 0)[real]
    if not (after := bench.attempt(with_values(inputs, {axis.label: other}))) or not (twin := twin_of(head, after)):
        return None

    def parts(node: Node, twin: Node) -> tuple[torch.Tensor, torch.Tensor]:
        places = sequences.places_of(bench, axis, node)
        index = tuple(
            real if n in places and size == axis.steps else slice(None) for n, size in enumerate(node.value.shape)
        )
        return node.value[index], twin.value[index]

    if not differ(*parts(head, twin)):
        return True
    first = wrong_chain(head, after, lambda node, twin: differ(*parts(node, twin)))[0]
    is_attention = first.name in FUSED or first in attentions(before)
    return _leak(first, found, pads, distance(*parts(head, twin))) if is_attention else None


def _leak(first: Node, found: Padding, pads: int, change: float) -> PaddingLeak:
    told = "mask" if found.masks else "lengths" if found.lengths else "id" if found.tested is not None else "index"
    return PaddingLeak(
        source=found.axis.label,
        told=told,
        by=found.masks[0].label if found.masks else found.lengths[0] if found.lengths else str(found.pad_id),
        first=first.describe(),
        kind=_kind(first),
        pads=pads,
        change=change,
        side_is_known=bool(found.lengths or found.seen is not None or any(mask.side for mask in found.masks)),
    )


def _kind(first: Node) -> str:
    if first.name in FUSED or first.name == "softmax":
        return "attention"
    if mixes_steps(first):
        return "recurrence"
    if first.name in ("getitem", "select"):
        return "last step"
    is_local = first.name.startswith(("conv", "max_pool", "avg_pool", "unfold", "pad", "interpolate"))
    return "margin" if is_local and first.value.shape[-1] > 1 else "pooling"
