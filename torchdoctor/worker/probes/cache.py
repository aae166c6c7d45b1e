"""Decode the last step from what the earlier ones left, against the full pass."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchdoctor.records.common import Observation
from torchdoctor.rules.cache_mismatch import CacheMismatch
from torchdoctor.worker.analyses import padding, sequences
from torchdoctor.worker.analyses.attention import mixes_steps
from torchdoctor.worker.analyses.bench import Bench, labelled, with_values
from torchdoctor.worker.analyses.comparing import OTHER_SHAPE, differ, distance, twin_of, wrong_chain
from torchdoctor.worker.analyses.padding import with_argument
from torchdoctor.worker.analyses.recording import RECURRENT, VIEWS, Node, Recording, reach
from torchdoctor.worker.analyses.sequences import Axis, Timeline
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.tracing import containers
from torchdoctor.worker.tracing.containers import tensors_within

MAX_TRIES = 40
Outcome = CacheMismatch | bool  # False where nothing was carried


@comparison(passes=4, feeds={"cache-mismatch"})
def cache(bench: Bench) -> Iterator[Observation]:
    defaults = {name: each.default for name, each in signatures.signature_of(bench.model.forward).parameters.items()}
    values = defaults | {argument.name: argument.value for argument in bench.inputs.arguments}
    if len(values) < 2 or not any(mixes_steps(node) or node.name == "conv1d" for node in bench.base.nodes):
        return
    for axis in itertools.islice((axis for axis in sequences.axes_of_steps(bench) if axis.number < 2), 2):
        timeline = sequences.timeline_of(bench, axis)
        if not timeline or timeline.node is not bench.base.head or not bench.is_steady:
            continue
        mismatch = None
        for outcome in itertools.islice(_Decoding(timeline, values, defaults).outcomes(), MAX_TRIES):
            if outcome is True:
                yield bench.proved("cache-matches")
                return
            mismatch = mismatch or outcome or None
        if mismatch:
            yield mismatch
            return


class _Decoding:
    """No name says which argument takes the cache, so each is tried. One way that matches is enough."""

    def __init__(self, timeline: Timeline, values: dict[str, Any], defaults: dict[str, Any]) -> None:
        self._timeline, self._bench, self._values = timeline, timeline.bench, values
        self._axis: Axis = timeline.axis
        bench, axis = self._bench, self._axis
        found = padding.padding_of(bench.inputs, bench.base, axis)
        self._inputs = found.laid_out(bench.inputs, slice(None)) if found.masks or found.lengths else bench.inputs
        self._masks = [mask.label for mask in found.masks]
        for label in bench.tensors:  # targets, which one step may be too short for
            if defaults.get(label, 0) is None and label not in timeline.node.sources:
                self._inputs = with_argument(self._inputs, label, None)
        self._last = axis.steps - 1

    def _named(self, value: Any) -> list[str]:
        return [name for name, given in self._values.items() if type(given) is type(value) and given == value]

    def outcomes(self) -> Iterator[Outcome]:
        bench, axis = self._bench, self._axis
        for inputs in self._inputs, *(with_argument(self._inputs, name, True) for name in self._named(False)[:3]):
            earlier = sequences.cut(inputs, axis, 0, self._last)
            full = bench.base if inputs is bench.inputs else bench.attempt(inputs)
            first = sequences.shorter(bench, axis) if inputs is bench.inputs else bench.record(earlier)
            if not full or first.error or not self._is_causal(first, full):
                continue
            for name in self._named(0):  # the model keeps the cache, and is told where to write
                bench.attempt(earlier)
                step = bench.attempt(with_argument(self._step(inputs), name, self._last), afresh=False)
                forgetful = bench.attempt(with_argument(self._step(inputs), name, self._last))
                if (
                    step
                    and step.head
                    and (not forgetful or not forgetful.head or differ(step.head.value, forgetful.head.value))
                ):
                    yield self._compare(step, full, name)
            for carry in self._carries(first):
                for name in self._slots(carry):
                    yield from self._with_carry(inputs, name, carry, full, first)
            for name, empty in (
                itertools.product(self._named(None)[:2], (dict, list)) if not self._carries(first) else ()
            ):
                filled = bench.attempt(with_argument(earlier, name, carry := empty()))
                if filled and next(tensors_within(carry), None) is not None:
                    yield from self._with_carry(inputs, name, carry, full, filled)

    def _is_causal(self, first: Recording, full: Recording) -> bool:
        early, whole = self._timeline.node_in(first), self._timeline.node_in(full)
        if not early or not whole or whole.value.shape[self._timeline.along] != self._axis.steps:
            return False
        return not differ(early.value, whole.value.narrow(self._timeline.along, 0, self._last), OTHER_SHAPE)

    def _carries(self, first: Recording) -> list[Any]:
        parts = containers.split(first.result, lambda item: not callable(item))[0]
        holding = [part for part in parts if any(tensor.dim() for tensor in tensors_within(part))]
        return [part for part in holding if not (torch.is_tensor(part) and first.maker_of(part) is first.head)]

    def _slots(self, carry: Any) -> list[str]:
        def form(value: Any) -> list[torch.Size]:
            return [tensor.shape for tensor in tensors_within(value)]

        states = [
            name for name, given in self._values.items() if name != self._axis.label and form(given) == form(carry)
        ]
        return states or self._named(None)

    def _step(self, inputs: Inputs) -> Inputs:
        return sequences.cut(inputs, self._axis, self._last, self._last + 1)

    def _with_carry(
        self, inputs: Inputs, name: str, carry: Any, full: Recording, earlier: Recording
    ) -> Iterator[Outcome]:
        bench, step = self._bench, self._step(inputs)
        whole_masks = with_values(
            step, {label: labelled(inputs)[label] for label in self._masks if label in labelled(inputs)}
        )
        offsets: list[tuple[str, Any]] = [(other, self._last) for other in self._named(0) + self._named(None)]
        place = torch.tensor([self._last])
        offsets += [(o, at) for o in self._named(None) for at in (place.expand(self._axis.samples, 1), place)]
        calls = [whole_masks, step] if self._masks else [step]
        calls += [with_argument(calls[0], *offset) for offset in offsets if offset[0] != name]
        is_taken = False
        # Some models are given the whole sequence again, and cut it themselves.
        for number, call in enumerate([*calls, inputs]):
            recording = bench.record(with_argument(call, name, carry))
            is_taken |= _joins(recording, name)
            if not is_taken and number >= bool(self._masks):
                return
            if not recording.error and _joins(recording, name):
                outcome = self._compare(
                    recording, full, name, list(filter(None, map(earlier.maker_of, tensors_within(carry))))
                )
                yield outcome if outcome is True or call is not inputs else False

    def _compare(self, step: Recording, full: Recording, name: str, stored: Sequence[Node] = ()) -> Outcome:
        def ends(node: Node, twin: Node) -> tuple[torch.Tensor, torch.Tensor] | None:
            pairs = list(zip(node.value.shape, twin.value.shape, strict=True))
            if any(few != many and many - few != self._last for few, many in pairs):
                return None
            return node.value, twin.value[tuple(slice(many - few, None) for few, many in pairs)]

        head = self._timeline.node_in(step)
        if not head or not (twin := twin_of(head, full)) or not (parts := ends(head, twin)):
            return False
        if not differ(*parts, OTHER_SHAPE):
            return True
        chain = wrong_chain(
            head, full, lambda *both: None if not (parts := ends(*both)) else differ(*parts, OTHER_SHAPE / 10)
        )
        first = chain[0]
        if first.name == "cat" and (twin := twin_of(first, full)) and (joined := ends(first, twin)):
            is_reordered = not differ(joined[0].flatten().msort(), joined[1].flatten().msort(), OTHER_SHAPE)
            alike = (node for node in stored if any(torch.equal(node.value, part) for part in first.ins))
            first = first if is_reordered else next(alike, first)  # the fault is in what was stored
        return CacheMismatch(name, first.describe(), self._axis.steps, distance(*parts), of_positions=not first.sources)


def _joins(recording: Recording, name: str) -> bool:
    """The argument is put before the new step, or is a recurrence's state. Otherwise it is no cache."""
    takers = [
        node
        for node in recording.nodes
        if any((recording.label_of(t) or "").partition("[")[0] == name for t in node.ins)
    ]
    uses = reach(takers, lambda node: node.users if node.name in VIEWS | {"getitem", "detach", "unbind"} else ())
    return any(node.name in {"cat", "concat", *RECURRENT} and len(node.sources) > 1 for node in uses)
