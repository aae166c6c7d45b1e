"""Validation samples are also training samples.

## Why it matters
The model has learned their answers, so its score says little about new data. It comes of two splits that are drawn
apart, of a loader that is given the wrong data set, or of oversampling before the split. Samples are compared by their
indices, or else by their values. Scoring the training data is not reported beside a set that is held out, nor
where the script has no other data.

## Example
    training, validation = random_split(data, [0.8, 0.2])[0], random_split(data, [0.8, 0.2])[1]

## Instead
    training, validation = random_split(data, [0.8, 0.2])
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, rule


@dataclass(frozen=True)
class Overlap(Observation):
    checked: Span | None
    trained: Span | None
    share: float
    is_exact: bool
    is_all: bool  # or may be
    has_loader: bool


@rule(Family.LEAK, rests_on=MadeUp.VALUES)
def validation_overlap(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(Overlap):
        yield Fault(
            f"{'' if seen.is_exact else 'at least '}{seen.share:.0%} of the validation samples are trained on",
            at=seen.checked,
            related=(Related(seen.trained, "the training batches come from here"),),
            help="split once, before any oversampling, and give each loader its own part",
            severity=Severity.WARNING,
            meant=_intent.of_overlap(seen.is_all, seen.has_loader),
        )
