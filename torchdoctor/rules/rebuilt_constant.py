"""A constant is built on the CPU and copied to the device at every call.

## Why it matters
The GPU waits while Python builds it, and again for the copy, in every step. A buffer is built once and moves with the
model. Computed tensors of under 1,024 elements, and those filled with one value, are not reported.

## Example
    x = x + sinusoids(x.size(1), x.size(2)).to(x.device)

## Instead
    self.register_buffer("table", sinusoids(longest, width), persistent=False)
    x = x + self.table[: x.size(1)]
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.units import count_of, format_size
from torchdoctor.rules import _wording, rule


@dataclass(frozen=True)
class RebuiltConstant(Observation):
    move: Operation
    made: Operation | None
    calls: int
    size: int


@rule(Family.SPEED)
def rebuilt_constant(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(RebuiltConstant):
        built = f"{count_of(seen.calls, 'call')} on the CPU, and " if seen.calls else ""
        yield Fault(
            f"a constant is {'built and ' if seen.calls else ''}copied to the device at every call",
            at=seen.move.at,
            label="it depends on no input's values, and on no weight",
            notes=(f"each forward spends {built}a copy of {format_size(seen.size)} on it",),
            related=_wording.at(seen.made, "it is begun here"),
            help="build it in the constructor, and keep it with `register_buffer`",
            severity=Severity.NOTE,
        )
