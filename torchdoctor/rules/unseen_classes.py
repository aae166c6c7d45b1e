"""Validation has classes that training never sees.

## Why it matters
The model cannot get one of those samples right. It comes of splitting by position data that is stored class by class.
It is reported when a whole epoch was seen, or enough of a shuffled one to have met every class twenty times.

## Example
    training, validation = Subset(data, range(800)), Subset(data, range(800, 1000))

## Instead
    training, validation = random_split(data, [800, 200])
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.records.units import listing
from torchdoctor.rules import rule


@dataclass(frozen=True)
class UnseenClasses(Observation):
    trained: Span | None
    checked: Span | None
    classes: tuple[int, ...]
    share: float


@rule(Family.DATA, rests_on=MadeUp.VALUES)
def unseen_classes(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(UnseenClasses):
        yield Fault(
            f"{seen.share:.0%} of the validation samples are of classes that training never sees",
            at=seen.trained,
            label=f"these batches never hold {listing(list(map(str, seen.classes)))}",
            related=(Related(seen.checked, "the validation batches come from here"),),
            help="shuffle before splitting, or split each class",
            severity=Severity.WARNING,
        )
