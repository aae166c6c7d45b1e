"""The learning rate kills a layer's units, or moves nothing.

## Why it matters
A few steps that are as large as the weights push every ReLU of a layer below zero, where it gets no gradient and never
comes back: the loss stays at chance. A rate under 1e-6, with steps under a millionth of the weights, would need
millions of them to matter.

## Example
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3)

## Instead
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule


@dataclass(frozen=True)
class LearningRate(Observation):
    optimizer: str
    rate: float
    set_at: Span | None
    step_size: float  # as a share of the weights' norm
    killed: Operation | None = None
    alive_at_first: float = 0
    alive_now: float = 0


@rule(Family.OPTIMIZER, rests_on=MadeUp.VALUES)
def learning_rate(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(LearningRate):
        units = (
            f"{seen.alive_at_first:.0%} of this layer's units were active at first, and {seen.alive_now:.0%} are now"
        )
        yield Fault(
            f"a learning rate of {seen.rate:g} {'kills the units of a layer' if seen.killed else 'moves nothing'}",
            at=seen.set_at,
            label=f"one of {seen.optimizer}'s first steps was {seen.step_size:.2g} of the weights' size",
            related=(Related(seen.killed.cause, units),) if seen.killed else (),
            help="try a hundredth of it, or a warm-up"
            if seen.killed
            else "try 1e-3 for Adam, or 1e-2 for SGD; 1e-5 to fine-tune",
            severity=Severity.WARNING,
        )
