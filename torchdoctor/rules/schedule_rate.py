"""A scheduler is stepped at another rate than it was sized for.

## Why it matters
One that counts epochs and is stepped for each batch is spent in the first epochs. One that counts batches and is
stepped for each epoch never leaves its warm-up. Lightning steps a scheduler once an epoch unless it is told otherwise.
The run's length is read from the loops around the step, or from the trainer, and a copy of the scheduler is played to
that end, or for 20,000 steps.

## Example
    return [optimizer], [OneCycleLR(optimizer, 0.01, total_steps=steps)]

## Instead
    return [optimizer], [{"scheduler": OneCycleLR(optimizer, 0.01, total_steps=steps), "interval": "step"}]
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.records.units import count_of
from torchdoctor.rules import rule

_EACH_UPDATE = 'step it after every `optimizer.step()`; under Lightning, give it `"interval": "step"`'
_WORDS = {
    "warm-up": ("is stepped once an epoch, and never leaves its warm-up", _EACH_UPDATE),
    "slow": ("is sized in updates, and is stepped once an epoch", _EACH_UPDATE),
    "fast": ("is sized in epochs, and is stepped for every batch", "step it once an epoch, or size it in updates"),
    "accumulation": ("is sized in updates, and is stepped for every batch", "step it only when the optimizer steps"),
    "overrun": ("will run out of steps, and raise", "size it for every update of the run"),
}


@dataclass(frozen=True)
class ScheduleRate(Observation):
    kind: str
    how: str
    built: Span | None
    stepped: Span | None
    length: int
    calls: int
    epochs: int
    updates: int
    last_share: float  # of its highest rate


@rule(Family.OPTIMIZER, rests_on=MadeUp.SIZES)
def schedule_rate(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(ScheduleRate):
        what, cure = _WORDS[seen.how]
        run = f"{count_of(seen.epochs, 'epoch')} of " * bool(seen.epochs) + f"{count_of(seen.updates, 'update')} in all"
        yield Fault(
            f"`{seen.kind}` {what}",
            at=seen.built,
            label=f"its course takes {count_of(seen.length, 'step')}, and it will be given {seen.calls:,}",
            notes=(f"played through {run}, it ends at {seen.last_share:.2g} of its highest rate",),
            related=(Related(seen.stepped, "it is stepped here"),),
            help=cure,
            severity=Severity.WARNING,
        )
