"""A `view` or `reshape` is used to move an axis.

## Why it matters
A reshape keeps the elements in their order, and only draws the axes elsewhere. The shape comes out right, and each
"step" is a jumble of channels and steps. The model learns something, slowly and badly. The sizes must stay equal when
the input is resized, so chance is ruled out.

## Example
    x = x.view(batch, steps, channels)

## Instead
    x = x.transpose(1, 2)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.batch import Mixing
from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule
from torchdoctor.rules.future_leak import FutureLeak


@dataclass(frozen=True)
class Scrambled(Observation):
    reshape: Operation
    before: tuple[int, ...]
    after: tuple[int, ...]
    size: int | None  # of the axis that both have


@rule(Family.DATAFLOW, rests_on=MadeUp.AXES)
def scrambled_axes(evidence: Evidence) -> Iterator[Fault]:
    told = {mixing.first.at for mixing in evidence.of(Mixing) if mixing.first}
    told |= {leak.first.at for leak in evidence.of(FutureLeak) if leak.first}
    for seen in evidence.of(Scrambled):
        if seen.reshape.at not in told:
            yield Fault(
                f"`{seen.reshape.title}` moves an axis without moving its elements",
                at=seen.reshape.at,
                label=f"{list(seen.before)} becomes {list(seen.after)}",
                notes=(
                    f"both have an axis of {seen.size}, and other elements lie along it"
                    if seen.size
                    else "the last axis is filled with neighbouring places, and not with the channels of one place",
                ),
                help="move axes with `transpose` or `permute`, and reshape only to split or merge neighbours",
                severity=Severity.WARNING,
            )
