"""The training data is sorted by class, and is not shuffled.

## Why it matters
Each batch holds one class. The model learns to predict whichever came last, and forgets the others: its training loss
looks fine between the jumps, and its accuracy stays near chance.

## Example
    loader = DataLoader(ImageFolder(root), batch_size=32)

## Instead
    loader = DataLoader(ImageFolder(root), batch_size=32, shuffle=True)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.fixes import Mend
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.records.units import count_of
from torchdoctor.rules import rule
from torchdoctor.source import editing
from torchdoctor.source.code import calls_at
from torchdoctor.source.editing import mend


@dataclass(frozen=True)
class SortedClasses(Observation):
    at: Span | None
    samples: int
    runs: int
    classes: int
    has_loader: bool


@rule(Family.DATA, rests_on=MadeUp.VALUES)
def sorted_classes(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(SortedClasses):
        yield Fault(
            "the training data comes sorted by class",
            at=seen.at,
            label=f"in {seen.samples:,} samples, the class changed {count_of(seen.runs - 1, 'time')}",
            help="give the loader `shuffle=True`"
            if seen.has_loader
            else "take the samples in the order of a `torch.randperm`, anew for each epoch",
            severity=Severity.WARNING,
            mends=_shuffled(seen.at) if seen.has_loader else (),
        )


def _shuffled(at: Span | None) -> Iterator[Mend]:
    for call in calls_at(at):
        yield from mend("shuffle the loader", editing.with_argument(call, "shuffle", "True", 2))
