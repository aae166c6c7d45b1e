"""An input has no effect on any output.

## Why it matters
The model trains, and cannot use what it was told: a diffusion model is blind to its time step, or a generator to its
class. Either the result is never used, or a later operation cancels it: instance norm removes what is added to a whole
channel, and softmax what is added to every score. An argument that forward never reads is a note, as is one that a
branch may use.

## Example
    h = self.instance_norm(h + time[:, :, None, None])

## Instead
    h = self.instance_norm(h) + time[:, :, None, None]
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Operation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.gradient import UnusedParameters
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, _wording, rule
from torchdoctor.rules.dropped_result import DroppedResult
from torchdoctor.rules.future_leak import FutureLeak
from torchdoctor.rules.padding_leak import PaddingLeak


@dataclass(frozen=True)
class DeadInput(Observation):
    name: str
    how: Literal["unread", "dropped", "cancelled"]
    at: Span | None
    last: Operation | None = None
    may_be_used: bool = False
    is_mask: bool = False


@rule(Family.DATAFLOW, rests_on=MadeUp.AXES)
def dead_input(evidence: Evidence) -> Iterator[Fault]:
    is_leak_told = evidence.first(PaddingLeak) or evidence.first(FutureLeak)
    dropped = {seen.operation.at for seen in evidence.of(DroppedResult)} | {
        u.called for u in evidence.of(UnusedParameters)
    }
    for dead in evidence.of(DeadInput):
        if dead.how == "cancelled" and dead.last:
            yield Fault(
                f"`{dead.name}` has no effect: `{dead.last.title}` cancels it",
                at=dead.at,
                label="its input changes, and its result does not",
                notes=(f"other values of `{dead.name}` gave the same outputs, in both modes",),
                related=_wording.at(dead.last, "{} is called here"),
                help="bring it in after this, or in a way that is not the same along the axis that this works on",
                severity=Severity.WARNING,
            )
        elif not (is_leak_told and (dead.is_mask or dead.how == "unread")) and dead.at not in dropped:
            yield Fault(
                f"`{dead.name}` has no effect on any output",
                at=dead.at,
                label="this is the last that is made of it" if dead.last else "forward never reads it",
                help="use it, or remove it",
                severity=Severity.WARNING,
                meant=_intent.of_dead_input(dead.how == "unread", dead.may_be_used),
            )
