"""A running average of the weights shares its storage with the weights.

## Why it matters
`param.data`, `detach()` and `state_dict()` make no copy. The average is then the model itself: it smooths nothing, and
an update in place shrinks the real weights a little at every step.

## Example
    shadow = {name: weight.data for name, weight in model.named_parameters()}

## Instead
    shadow = {name: weight.detach().clone() for name, weight in model.named_parameters()}
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.rules import rule


@dataclass(frozen=True)
class SharedAverage(Observation):
    at: Span | None


@rule(Family.OPTIMIZER)
def broken_average(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(SharedAverage):
        yield Fault(
            "the average of the weights is the weights themselves",
            at=seen.at,
            label="both sides of this are the same memory",
            help="start the average from a copy: `clone()` each tensor, or `copy.deepcopy` the model",
        )
