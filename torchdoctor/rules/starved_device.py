"""Most of a step goes on loading data, or on work outside the model, while a GPU would wait.

## Why it matters
A faster GPU shortens none of it. It is reported from 10 ms and half of the median step, timed on this machine with our
own cost left out. The model's share is larger on a CPU than it will be on a GPU, so there the wait is worse. The line
is the one that was most often found running.

## Example
    loader = DataLoader(images, 64)

## Instead
    loader = DataLoader(images, 64, num_workers=4, persistent_workers=True)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule


@dataclass(frozen=True)
class Starved(Observation):
    phase: str
    at: Span
    seconds: float
    step_seconds: float
    line_share: float


@rule(Family.SPEED, rests_on=MadeUp.VALUES)
def starved_device(evidence: Evidence) -> Iterator[Fault]:
    for seen in list(evidence.of(Starved))[:1]:
        is_data = seen.phase == "data"
        yield Fault(
            f"most of a step goes on {'waiting for data' if is_data else 'work outside the model'}",
            at=seen.at,
            label=f"{seen.line_share:.0%} of that is spent here",
            notes=(f"{1000 * seen.seconds:,.0f} ms of a step's {1000 * seen.step_seconds:,.0f} ms, on this machine",),
            help="give the loader more `num_workers`, or do this once and keep the result"
            if is_data
            else "do it less often, or outside the loop",
            severity=Severity.NOTE,
        )
