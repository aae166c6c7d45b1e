"""A table of positions is laid along the batch axis.

## Why it matters
Every step of a sample gets the same position, so the model cannot tell their order, and a sample's prediction depends
on its place in the batch. It comes of a positional encoding written for `[steps, batch, width]`, in a model that is
`batch_first`, or the reverse.

## Example
    x = x + self.table[: x.size(0)]

## Instead
    x = x + self.table[: x.size(1)].transpose(0, 1)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule


@dataclass(frozen=True)
class PositionsBySample(Observation):
    operation: Operation
    table: tuple[int, ...]
    data: tuple[int, ...]


@rule(Family.DATAFLOW, rests_on=MadeUp.AXES)
def positions_by_sample(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(PositionsBySample):
        yield Fault(
            "positions follow the samples, and not their steps",
            at=seen.operation.at,
            label=f"a table of {list(seen.table)} meets data of {list(seen.data)}",
            notes=("the same sample gave another output at another place in the batch",),
            help="slice the table by the number of steps, and lay it along their axis",
        )
