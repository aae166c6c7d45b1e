"""A statement computes a tensor and throws it away.

## Why it matters
Most of torch's functions return a new tensor and leave their argument as it was. The activation, mask or dropout that
the line seems to apply is not applied, and the model trains without it.

## Example
    x.relu()

## Instead
    x = x.relu()
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.rules import _mends, rule
from torchdoctor.rules.future_leak import FutureLeak


@dataclass(frozen=True)
class DroppedResult(Observation):
    operation: Operation


@rule(Family.DATAFLOW)
def dropped_result(evidence: Evidence) -> Iterator[Fault]:
    leaks = {leak.first.at for leak in evidence.of(FutureLeak) if leak.first}
    for dropped in evidence.of(DroppedResult):
        if dropped.operation.at not in leaks:
            yield Fault(
                f"the result of `{dropped.operation.title}` is thrown away",
                at=dropped.operation.at,
                label="this returns a new tensor, and changes nothing",
                help="assign the result",
                mends=_mends.assigned(dropped.operation.at),
                severity=Severity.WARNING,
            )
