"""`view(-1, n)` cuts each sample into pieces, or joins several, because `n` is not the size of one.

## Why it matters
The `-1` absorbs the mistake, so forward runs. The output then has the wrong number of rows, and the error comes later,
in the loss: "Expected input batch_size to match target batch_size".

## Example
    x = x.view(-1, 8 * 13 * 13)  # given 8 × 26 × 26

## Instead
    x = x.flatten(1)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule


@dataclass(frozen=True)
class BatchReshaped(Observation):
    """A reshape made rows that are not samples, and the output has as many."""

    reshape: Operation
    per_sample: int
    per_row: int


@rule(Family.BATCH, rests_on=MadeUp.AXES)
def batch_size_changed(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(BatchReshaped):
        yield Fault(
            f"`{seen.reshape.title}` changes the number of samples",
            at=seen.reshape.at,
            label=f"each sample has {seen.per_sample:,} values, and this makes rows of {seen.per_row:,}",
            help=f"use `flatten(1)`, and build the next layer for {seen.per_sample:,} features",
            severity=Severity.WARNING,
        )
