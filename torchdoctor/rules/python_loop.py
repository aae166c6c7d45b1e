"""Forward loops in Python over the samples or the steps, or waits for the device in each round.

## Why it matters
Each call launches a kernel that has almost nothing to do, and a GPU spends longer on launching than on computing.
Reading a value, as `.item()` and `if tensor` do, also waits for all that was launched. A loop is reported when its
calls grow with an axis of the input. A recurrence cannot be batched, and is not.

## Example
    scores = torch.stack([query @ key for query, key in zip(queries, keys)])

## Instead
    scores = (queries * keys).sum(-1)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.records.units import count_of
from torchdoctor.rules import rule


@dataclass(frozen=True)
class PythonLoop(Observation):
    first: Operation
    unit: str
    size: int
    calls: int
    all_calls: int
    syncs: int


@rule(Family.SPEED, rests_on=MadeUp.AXES)
def python_loop(evidence: Evidence) -> Iterator[Fault]:
    for loop in evidence.of(PythonLoop):
        cost = f"{loop.calls:,} of forward's {loop.all_calls:,} calls into torch, for {count_of(loop.size, loop.unit)}"
        yield Fault(
            f"forward waits for the device for each {loop.unit}"
            if loop.syncs
            else f"forward loops in Python over each {loop.unit}",
            at=loop.first.at,
            label=f"`{loop.first.title}` reads a value" if loop.syncs else "no round needs the one before",
            notes=(cost + (f"; {loop.syncs:,} of them wait" if loop.syncs else ""),),
            help="work on the whole tensor, with broadcasting, `torch.where` or `gather`",
            severity=Severity.NOTE,
        )
