"""Validation data is augmented at random.

## Why it matters
Its scores are lower than the model deserves, and differ between runs on the same weights, so the "best" epoch is partly
luck. It comes of `random_split` on a data set that has the training transform. Once the script has ended, one sample is
fetched several times. A data set that makes its samples up, or whose labels change with them, is not reported.

## Example
    training, validation = random_split(ImageFolder(root, augment), [0.8, 0.2])

## Instead
    training = Subset(ImageFolder(root, augment), order[:split])
    validation = Subset(ImageFolder(root, resize), order[split:])
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule


@dataclass(frozen=True)
class RandomValidation(Observation):
    made: Span | None
    loader: Span | None


@rule(Family.DATA, rests_on=MadeUp.VALUES)
def random_validation(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(RandomValidation):
        yield Fault(
            "the validation data is augmented at random",
            at=seen.made,
            label="one sample of this gives other values each time, with the same label",
            related=(Related(seen.loader, "it is loaded here"),),
            help="give validation a data set of its own, with only the fixed transforms",
            severity=Severity.WARNING,
        )
