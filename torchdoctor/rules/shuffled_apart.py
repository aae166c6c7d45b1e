"""Inputs and labels are shuffled apart.

## Why it matters
Each input gets another sample's label, so there is nothing to learn: the loss stays at chance, or falls only by
memorising. It is seen where the two go through different permutations, or the same input comes again with another
label.

## Example
    x, y = x[torch.randperm(len(x))], y[torch.randperm(len(y))]

## Instead
    order = torch.randperm(len(x))
    x, y = x[order], y[order]
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule


@dataclass(frozen=True)
class ShuffledApart(Observation):
    at: Span | None
    other: Span | None
    conflicts: float | None = None  # the share of repeated inputs whose label had changed


@rule(Family.DATA, rests_on=MadeUp.VALUES)
def shuffled_apart(evidence: Evidence) -> Iterator[Fault]:
    found = sorted(evidence.of(ShuffledApart), key=lambda seen: seen.conflicts is not None)
    for seen in found[:1]:
        conflicts = next((each.conflicts for each in found if each.conflicts), None)
        yield Fault(
            "inputs and labels are shuffled apart",
            at=seen.at,
            label="" if seen.conflicts else "this draws an order of its own",
            notes=(f"of the inputs that came again, {conflicts:.0%} had another label",) if conflicts else (),
            related=(Related(seen.other, "the labels are used here" if seen.conflicts else "and so does this"),),
            help="draw one order, and index both with it",
            severity=Severity.WARNING,
        )
