"""Follow one axis of an input through a pass. Sizes are often equal by chance, so it is cut, to see what shrinks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from torchdoctor.worker.analyses.bench import Bench, labelled, with_values
from torchdoctor.worker.analyses.comparing import SAME_SHAPE, differ, is_masklike, shaken, twin_of
from torchdoctor.worker.analyses.masks import is_triangular
from torchdoctor.worker.analyses.recording import Node, Recording, reach
from torchdoctor.worker.subject.inputs import Inputs

MIN_STEPS, MAX_SIGNALS = 4, 3


@dataclass(frozen=True)
class Axis:
    """One along which an input's steps may lie."""

    label: str
    number: int
    steps: int
    samples: int

    @property
    def of_batch(self) -> int:
        return int(self.number == 0)


def axes_of_steps(bench: Bench) -> Iterator[Axis]:
    """The likeliest first."""
    inputs = bench.inputs
    order = ((1, 2), (0,))[inputs.batch_axis == 1] if inputs.batch_evidence or inputs.batch_axis else (1, 2, 0)
    for number in order:
        for label, tensor in list(bench.signals.items())[:MAX_SIGNALS]:
            if number < tensor.dim() <= 3 and tensor.shape[number] >= MIN_STEPS:
                yield Axis(label, number, tensor.shape[number], tensor.shape[int(number == 0)])


def cut(inputs: Inputs, axis: Axis, start: int, stop: int, only: set[str] | None = None) -> Inputs:
    """These steps of the input, and of all that goes with it. Masks and lengths follow."""
    like, values = labelled(inputs)[axis.label], {}
    for label, tensor in labelled(inputs).items():
        if only is not None and label not in only:
            continue
        part = tensor.detach()
        if could_be_lengths(tensor, axis):
            part = part.clamp(max=stop - start)
        for number in _axes_like(tensor, like, axis):
            part = part.narrow(number, start, stop - start)
        values[label] = part.contiguous()
    arguments = (
        replace(each, value=stop - start) if type(each.value) is int and each.value == axis.steps else each
        for each in with_values(inputs, values).arguments
    )
    return replace(inputs, arguments=tuple(arguments))


def could_be_lengths(tensor: torch.Tensor, axis: Axis) -> bool:
    is_whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    is_one_each = tensor.numel() == len(tensor) == axis.samples if tensor.dim() else False
    return is_whole and is_one_each and 0 < int(tensor.min()) <= int(tensor.max()) <= axis.steps


def _axes_like(tensor: torch.Tensor, like: torch.Tensor, axis: Axis) -> list[int]:
    if tensor is like:
        return [axis.number]
    last_two = [number for number in range(tensor.dim())[-2:] if tensor.shape[number] == axis.steps]
    is_mask = tensor.dim() > 1 and is_masklike(tensor)
    if is_mask and len(last_two) == 2 and (axis.steps != axis.samples or tensor.dim() > 2 or is_triangular(tensor)):
        return last_two
    if tensor.dim() > max(axis.number, 1) and all(
        tensor.shape[n] == like.shape[n] for n in (axis.number, axis.of_batch)
    ):
        return [axis.number]
    is_a_row_each = tensor.shape in ((axis.samples, axis.steps), (1, axis.steps))
    is_one_row = tensor.shape == (axis.steps,) and axis.steps != axis.samples
    return last_two[-1:] if is_mask or is_a_row_each or is_one_row else []


def shorter(bench: Bench, axis: Axis) -> Recording:
    """The pass with one step fewer, which may have failed."""
    if axis not in bench.answers:
        bench.answers[axis] = bench.record(cut(bench.inputs, axis, 0, axis.steps - 1))
    return bench.answers[axis]


def places_of(bench: Bench, axis: Axis, node: Node) -> list[int]:
    """The axes of a call's value that have a place for each step."""
    if node.value is None:
        return []
    shape = node.value.shape
    if twin := twin_of(node, shorter(bench, axis)):
        return [number for number, size in enumerate(shape) if size - twin.value.shape[number] == 1]
    found = [n for n, size in enumerate(shape) if size == axis.steps] if axis.label in node.sources else []
    return found[1:] if axis.steps == axis.samples and axis.number and found[:1] == [0] else found


@dataclass(frozen=True)
class Timeline:
    """The last value that has a place for each step of an input."""

    bench: Bench
    axis: Axis
    node: Node
    along: int
    is_output: bool  # the model predicts for each step, and does not pool them or pick one

    def first_reached(self, before: Recording, after: Recording) -> int | None:
        """The earliest step of the input whose output differs between two passes."""
        changed = self.changed_steps(before, after)
        return next((step for step, is_changed in enumerate(changed) if is_changed), None)

    def changed_steps(self, before: Recording, after: Recording) -> list[bool]:
        """By the input's steps. Places beyond their number are taken to come first, as a prompt does."""
        one, other = (self.node_in(recording) for recording in (before, after))
        if one is None or other is None or one.value.shape != other.value.shape:
            return []
        a, b = (node.value.float().movedim(self.along, 0).flatten(1).nan_to_num(0, 0, 0) for node in (one, other))
        rounding = max(SAME_SHAPE, 8 * torch.finfo(one.value.dtype).eps)
        changed = ((a - b).abs().amax(1) > rounding * a.masked_fill(a < -1e3, 0).abs().max()).tolist()
        missing = self.axis.steps - len(changed)
        return [False] * max(missing - self._unread, 0) + changed[max(-missing, 0) :]

    def node_in(self, recording: Recording) -> Node | None:
        node = recording.by_key.get(self.node.key) or (recording.head if self.node is self.bench.base.head else None)
        return node if node and node.value is not None and node.value.dim() == self.node.value.dim() else None

    @property
    def _unread(self) -> int:
        """A model that makes its own targets reads all but the last steps."""
        readers = (node for node in self.bench.base.named({"getitem"}) if node.sources == {self.axis.label})
        starts = (node for node in readers if node.value is not None and not node.is_weighted)
        sizes = (
            n.value.shape[self.axis.number] for n in starts if _starts_alike(n) and n.value.dim() == n.ins[0].dim()
        )
        size = self.node.value.shape[self.along]
        return self.axis.steps - size if size in sizes else 0

    def with_steps_changed(self, inputs: Inputs, start: int, stop: int | None = None) -> Inputs:
        tensor, number = labelled(inputs)[self.axis.label].detach(), self.axis.number
        changed, count = tensor.clone(), (stop or self.axis.steps) - start
        changed.narrow(number, start, count).copy_(shaken(tensor).narrow(number, start, count))
        return with_values(inputs, {self.axis.label: changed})

    def looks_back(self, inputs: Inputs, before: Recording) -> bool:
        """Otherwise these are samples, or the model takes each step alone."""
        step = self.axis.steps // 2 - 1
        after = self.bench.attempt(self.with_steps_changed(inputs, 0, step + 1))
        return after is not None and any(self.changed_steps(before, after)[step + 1 :])


def _starts_alike(view: Node) -> bool:
    return bool(view.value.storage_offset() == view.ins[0].storage_offset())


def timeline_of(bench: Bench, axis: Axis) -> Timeline | None:
    head = bench.base.head
    assert head
    for node in reversed(reach([head])):
        places = places_of(bench, axis, node) if node.is_activation and axis.label in node.sources else []
        if len(places) == 1 and node.value.is_floating_point() and node.value.dim() > 1:
            twin = twin_of(head, shorter(bench, axis))
            is_output = node is head or (twin is not None and twin.value.numel() < head.value.numel())
            return Timeline(bench, axis, node, places[0], is_output)
    return None


def holds_before(bench: Bench, axis: Axis, step: int, node: Node, twin: Node) -> bool | None:
    """Whether a value is the same in two passes, as far as it belongs to the steps before this one."""
    one, other = node.value, twin.value
    if one.shape != other.shape:
        return None
    places = places_of(bench, axis, node)
    if not places and any(size > axis.steps and size % axis.steps == 0 for size in one.shape) and differ(one, other):
        return None  # the steps may be folded into another axis
    for number in places:  # a square of scores is judged by its corner
        count = max(step + min(one.shape[number] - axis.steps, 0), 0)
        one, other = one.narrow(number, 0, count), other.narrow(number, 0, count)
    return not differ(one, other)
