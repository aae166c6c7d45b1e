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
from torchdoctor.records.fixes import Mend
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule
from torchdoctor.rules.future_leak import FutureLeak
from torchdoctor.source import editing
from torchdoctor.source.code import calls_at
from torchdoctor.source.editing import mend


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
                mends=_permuted(seen),
            )


def _permuted(seen: Scrambled) -> Iterator[Mend]:
    """Where the sizes, after the batch's, tell which axis goes where."""
    before, after = seen.before[1:], seen.after[1:]
    if seen.before[0] == seen.after[0] and sorted(before) == sorted(after) and len(set(before)) == len(before):
        order = ", ".join(str(axis) for axis in (0, *(before.index(size) + 1 for size in after)))
        for call in (call for call in calls_at(seen.reshape.at) if call.operands):
            yield from mend("move the axes", editing.replaced(call, f"{call.operands[0].as_operand}.permute({order})"))
