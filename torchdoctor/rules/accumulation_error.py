"""Gradients are accumulated over several batches, and are cleared in between, or never averaged.

## Why it matters
If `zero_grad()` runs for every batch, each step sees only the last: most of the data is computed and thrown away. If
mean losses are summed, the gradient is as many times too large as there are batches, which for SGD multiplies the
learning rate. Adam and its like divide that out, and get a note.

## Example
    optimizer.zero_grad()
    loss.backward()
    if index % 4 == 3:
        optimizer.step()

## Instead
    (loss / 4).backward()
    if index % 4 == 3:
        optimizer.step()
        optimizer.zero_grad()
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.rules import _intent, rule


@dataclass(frozen=True)
class Accumulation(Observation):
    how: Literal["cleared", "summed"]
    at: Span | None
    other: Span | None
    batches: int
    optimizer: str


@rule(Family.OPTIMIZER)
def accumulation_error(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(Accumulation):
        if seen.how == "cleared":
            yield Fault(
                f"each step follows {seen.batches} backward calls, and sees only the last",
                at=seen.at,
                label="this clears what has been accumulated",
                related=(Related(seen.other, "the gradients are computed here"),),
                help="call `zero_grad()` only after the optimizer has stepped",
            )
        else:
            yield Fault(
                f"the mean losses of {seen.batches} batches are summed, and not averaged",
                at=seen.at,
                label=f"the step's gradient is {seen.batches} times that of one large batch",
                related=(Related(seen.other, "the step is here"),),
                help=f"divide the loss by {seen.batches} before `backward`",
                severity=Severity.WARNING,
                meant=_intent.of_summing(seen.optimizer),
            )
