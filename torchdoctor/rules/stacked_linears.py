"""Two linear layers follow one another with nothing between them but dropout.

## Why it matters
Together they are one linear map, so the hidden layer adds weights and no power. An activation has usually been left
out. A middle that is no wider than either end may be a low-rank factorisation, and is not reported; nor are layers of
two modules that happen to meet.

## Example
    nn.Sequential(nn.Linear(20, 128), nn.Linear(128, 2))

## Instead
    nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 2))
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.rules import _intent, rule
from torchdoctor.rules.dropped_result import DroppedResult


@dataclass(frozen=True)
class StackedLinears(Observation):
    first: Operation
    second: Operation
    sizes: tuple[int, int, int]


@rule(Family.DATAFLOW)
def stacked_linears(evidence: Evidence) -> Iterator[Fault]:
    if evidence.first(DroppedResult):  # which is most likely the activation
        return
    for seen in evidence.of(StackedLinears):
        assert seen.first.layer and seen.second.layer
        is_listed = seen.second.layer.path.rpartition(".")[2].isdigit()
        yield Fault(
            f"nothing lies between `{seen.first.layer.path}` and `{seen.second.layer.path}`: they are one layer",
            at=seen.second.cause if is_listed else seen.second.at,
            label="{} to {} to {} features, with no activation".format(*seen.sizes),
            related=(Related(seen.first.cause if is_listed else seen.first.at, "this is the first"),),
            help="put an activation between them, or keep one",
            severity=Severity.WARNING,
            meant=_intent.of_size(evidence, seen.first),
        )
