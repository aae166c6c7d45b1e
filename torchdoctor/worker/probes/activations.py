"""A softmax or sigmoid before another, or before a loss that applies its own."""

from collections.abc import Iterator

import torch

from torchdoctor.records.common import Observation
from torchdoctor.worker import channel
from torchdoctor.worker.analyses.activations import Activations, is_squashed, meet
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.tracer import tracer


@probe(needs={Need.NO_LOOP}, passes=1, feeds={"double-activation"})
def activations(subject: Subject) -> Iterator[Observation]:
    subject.model.train()
    with channel.held_back() as seen, tracer.watching(Activations()):
        output = subject.forward()
        for loss in subject.loss_calls() if isinstance(output, torch.Tensor) and is_squashed(output) else ():
            meet(output, loss.name, loss)
    yield from seen
