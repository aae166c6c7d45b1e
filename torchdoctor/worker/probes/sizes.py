"""What a training step holds at once."""

from collections.abc import Iterator

from torchdoctor.records.common import Observation
from torchdoctor.records.reasons import Gap
from torchdoctor.records.scenario import AS_WRITTEN, STEPS
from torchdoctor.worker.analyses.structure import Shapes
from torchdoctor.worker.devices import violations
from torchdoctor.worker.memory import tracing
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.tracer import tracer
from torchdoctor.worker.weightless.allocations import LargestTensors


@probe(needs={Need.FULL_SIZE, Need.NO_LOOP}, passes=STEPS, feeds={"oversized-tensor", "over-budget", "memory-growth"})
def sizes(subject: Subject) -> Iterator[Observation]:
    """The trace that `memplan` would make."""
    with violations.collected(), tracer.watching(LargestTensors()) as largest, tracer.watching(Shapes()) as shapes:
        traced = tracing.trace(subject.model, subject.given, AS_WRITTEN, STEPS)
    yield shapes.tree_of(subject.model)  # if forward has failed, it shows how far the shapes got
    yield from (seen for seen in largest.seen() if not seen.is_weight)
    yield (
        Gap("probe-failed", detail="the `sizes` probe", cause=traced.stopped, minor=True) if traced.stopped else traced
    )
