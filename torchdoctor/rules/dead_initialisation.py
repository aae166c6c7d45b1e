"""Weights start at zero in a way that no gradient can ever move them from.

## Why it matters
Zeroing the last layer of a branch is fine, as it learns first and the rest follow. Zero two layers in a row, or one
before a ReLU, and each waits for the other for ever.

## Example
    for layer in self.hidden, self.head:
        nn.init.zeros_(layer.weight)

## Instead
    nn.init.zeros_(self.head.weight)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span, Weight
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _wording, rule


@dataclass(frozen=True)
class DeadInitialisation(Observation):
    """Parameters that learn from a random start, and never from the one that they are given."""

    weights: tuple[Weight, ...]
    initialised: Span | None


@rule(Family.GRADIENT, rests_on=MadeUp.VALUES)
def dead_initialisation(evidence: Evidence) -> Iterator[Fault]:
    for dead in evidence.of(DeadInitialisation):
        yield Fault(
            "weights that start at zero can never leave it",
            at=dead.initialised or dead.weights[0].built,
            label="set to zero here",
            notes=(f"{_wording.names(dead.weights)} learn from a random start, and not from this one",),
            help="start them at random, and zero at most the last layer of a branch",
        )
