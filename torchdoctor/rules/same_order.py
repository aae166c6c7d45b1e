"""A DistributedSampler gives the same order in every epoch.

## Why it matters
It shuffles by its seed and its epoch, so that the ranks agree, and the epoch stays 0 until it is told. Each rank then
sees the same share of the data, in the same batches, for the whole run.

## Example
    for epoch in range(epochs):
        for batch in loader: ...

## Instead
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in loader: ...
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.rules import rule


@dataclass(frozen=True)
class SameOrder(Observation):
    sampler: Span | None
    called: Span | None
    epochs: int


@rule(Family.DISTRIBUTED)
def same_order(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(SameOrder):
        yield Fault(
            "the sampler gives the same order in every epoch",
            at=seen.sampler,
            label=f"its epoch did not change in {seen.epochs} passes",
            related=(Related(seen.called, "its batches are used here"),),
            help="call `sampler.set_epoch(epoch)` at the start of each",
            severity=Severity.WARNING,
        )
