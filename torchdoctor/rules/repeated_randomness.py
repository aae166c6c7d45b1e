"""Workers or epochs repeat their random draws.

## Why it matters
Each worker gets a copy of the data set, and with it of any generator that it holds, made anew for every epoch. So all
draw the same numbers, and the augmentation has a fraction of its variety. Seeding inside the loop replays the epoch. An
IterableDataset that does not ask which worker it is in gives every sample once for each.

## Example
    noise = self.generator.normal(size=image.shape)

## Instead
    noise = torch.randn(image.shape)
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule


@dataclass(frozen=True)
class Repeated(Observation):
    by: Literal["workers", "epochs"]
    at: Span | None
    other: Span | None
    is_reseeded: bool = False
    is_data: bool = False


@rule(Family.DATA, rests_on=MadeUp.VALUES)
def repeated_randomness(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(Repeated):
        cure = "draw from torch's, numpy's or Python's global generator, or seed your own from `get_worker_info().seed`"
        if seen.is_reseeded or seen.is_data:
            cure = "seed once, before the loop" if seen.is_reseeded else "share the work out by `get_worker_info().id`"
        yield Fault(
            f"every {seen.by[:-1]} {'gives the same samples' if seen.is_data else 'draws the same random numbers'}",
            at=seen.at,
            related=(
                Related(seen.other, "the data set is made here" if seen.is_data else "the batches come from here"),
            ),
            help=cure,
            severity=Severity.WARNING,
        )
