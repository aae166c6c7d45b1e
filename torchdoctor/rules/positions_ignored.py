"""The order of the tokens makes no difference to an attention model.

## Why it matters
Attention sees a set. Unless positions are added, "dog bites man" and "man bites dog" give the same result, and an
image is a bag of patches. Two tokens are swapped, or an image is rolled by a patch. It is a warning if a table is there
and does not do its work, or if patches are joined by a class token, as in a ViT. Other patches, and ids, get a note,
since they may be a set. Sets of features are not reported.

## Example
    x = self.tokens(ids) + self.places(torch.zeros_like(ids))

## Instead
    x = self.tokens(ids) + self.places(torch.arange(ids.size(1), device=ids.device))
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.batch import Mixing
from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, rule

_LABELS = {
    "constant": "what is added here is the same at every step",
    "dropped": "this never reaches the output",
    "patches": "no positions have been added to the patches",
    "bag": "no positions have been added to the patches",
    "ids": "no positions have been added to the tokens",
}


@dataclass(frozen=True)
class PositionsIgnored(Observation):
    how: str
    operation: Operation


@rule(Family.DATAFLOW, rests_on=MadeUp.AXES)
def positions_ignored(evidence: Evidence) -> Iterator[Fault]:
    if evidence.first(Mixing):  # the attention runs along another axis
        return
    for seen in evidence.of(PositionsIgnored):
        change = "rolling the image by one patch" if seen.how in ("patches", "bag") else "swapping two tokens"
        yield Fault(
            "the order of the tokens makes no difference",
            at=seen.operation.at,
            label=_LABELS[seen.how],
            notes=(f"{change} left the results as they were",),
            help="add a different vector to each step, before the first attention",
            severity=Severity.WARNING,
            meant=_intent.of_order(seen.how),
        )
