"""A scheduler is never stepped, or belongs to an optimizer that is not the one at work.

## Why it matters
The learning rate stays where it started, which after a warm-up is near zero, and without one is too high to settle. It
is a note if the script has a line that steps it, in a branch that was not taken.

## Example
    scheduler = StepLR(optimizer, 10)
    optimizer = torch.optim.Adam(model.parameters())

## Instead
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = StepLR(optimizer, 10)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.units import count_of
from torchdoctor.rules import _intent, rule


@dataclass(frozen=True)
class IdleScheduler(Observation):
    kind: str
    built: Span | None
    updates: int
    other: Span | None = None  # the optimizer that is left without one
    may_be_stepped: bool = False


@rule(Family.OPTIMIZER)
def idle_scheduler(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(IdleScheduler):
        yield Fault(
            f"`{seen.kind}` is given the wrong optimizer" if seen.other else f"`{seen.kind}` is never stepped",
            at=seen.built,
            notes=(f"{count_of(seen.updates, 'update')} went by, and it did not change their rate",),
            related=(Related(seen.other, "this one takes the steps, and has no scheduler"),),
            help="build it with the optimizer that takes the steps"
            if seen.other
            else "call its `step()`; under Lightning, return it from `configure_optimizers`",
            severity=Severity.WARNING,
            meant=_intent.of_branch(seen.may_be_stepped),
        )
