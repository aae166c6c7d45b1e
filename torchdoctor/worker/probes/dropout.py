"""Dropout that stays on in eval mode."""

from collections.abc import Iterator

from torchdoctor.records.common import Observation
from torchdoctor.records.mode import DropoutInEval
from torchdoctor.worker.probes import probe
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.events import Call, dropout_probability
from torchdoctor.worker.tracing.tracer import Observer, tracer


@probe(passes=1, feeds={"dropout-in-eval"})
def dropout(subject: Subject) -> Iterator[Observation]:
    subject.model.eval()
    with subject.lightly(), tracer.watching(_Dropouts(subject)) as dropouts:
        subject.forward()
    yield from dropouts.seen


class _Dropouts(Observer):
    def __init__(self, subject: Subject) -> None:
        self._owned = set(map(id, subject.model.modules()))
        self.seen: list[DropoutInEval] = []

    def calling(self, call: Call) -> None:
        module = call.origin.module
        if (probability := dropout_probability(call)) and module is not None and call.origin.site:
            is_owned = id(module) in self._owned
            if is_owned or layers.construction_of(module).in_forward:  # otherwise the fault is that it is not owned
                self.seen.append(DropoutInEval(call.origin.describe(), probability, is_owned and module.training))
