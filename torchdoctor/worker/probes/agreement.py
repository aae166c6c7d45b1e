"""What only a real accelerator can tell: whether it agrees with the CPU."""

from collections.abc import Iterator

import torch

from torchdoctor.records.common import Observation
from torchdoctor.records.progress import Remark
from torchdoctor.worker.analyses.agreement import Side, Unsteady, compare
from torchdoctor.worker.devices import violations
from torchdoctor.worker.devices.machine import HOST, machine
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject.subject import Subject


@probe(needs={Need.REAL_ACCELERATOR, Need.VALUES}, passes=10, feeds={"device-disagreement"})
def agreement(subject: Subject) -> Iterator[Observation]:
    # TF32, the default for convolutions, keeps three digits: enough to tip ReLUs and so to move gradients.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    yield between(subject, Side(HOST), Side(machine.kind))


def between(subject: Subject, reference: Side, other: Side) -> Observation:
    try:
        with violations.collected():
            found = compare(subject, reference, other)
    except Unsteady:
        return Remark(f"{other} was not compared with {reference}: the output is random, even in eval mode")
    return found or Remark(f"outputs and gradients on {other} agree with those on {reference}")
