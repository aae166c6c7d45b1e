"""Validation data is scaled otherwise than training data.

## Why it matters
The model is scored on values that it has never seen, and looks far worse than it is. Usually one of the two pipelines
lacks the normalisation, or the division by 255. It is reported where the sizes differ fivefold, or where one side lies
within 0 and 1 and the other is centred.

## Example
    validation = MNIST(root, train=False, transform=ToTensor())

## Instead
    validation = MNIST(root, train=False, transform=Compose([ToTensor(), normalise]))
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule


@dataclass(frozen=True)
class ScalingMismatch(Observation):
    checked: Span | None
    trained: Span | None
    checked_range: tuple[float, float]
    trained_range: tuple[float, float]


@rule(Family.DATA, rests_on=MadeUp.VALUES)
def scaling_mismatch(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(ScalingMismatch):
        yield Fault(
            "the validation inputs are scaled otherwise than the training inputs",
            at=seen.checked,
            label="these run from {:.3g} to {:.3g}".format(*seen.checked_range),
            related=(Related(seen.trained, "these run from {:.3g} to {:.3g}".format(*seen.trained_range)),),
            help="give both the same normalisation, with the training data's statistics",
            severity=Severity.WARNING,
        )
