"""The model is given what it is to predict.

## Why it matters
It learns to copy the answer, scores almost perfectly, and is useless where the answer is not known. Either a column of
the input equals the target in every sample, or the label itself goes through the model's layers. An autoencoder, whose
target is its whole input, is not reported; nor is a trial on random numbers that takes some of them for its target.

## Example
    loss = F.mse_loss(model(table), table[:, -1:])

## Instead
    loss = F.mse_loss(model(table[:, :-1]), table[:, -1:])
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _wording, rule


@dataclass(frozen=True)
class TargetInInput(Observation):
    source: str
    place: tuple[int, ...] | None  # within a sample; None if the input is the label
    entry: Operation
    target: Operation
    is_drawn: bool = False  # the input is random numbers, and the caller takes some of them for a target


@rule(Family.LEAK, rests_on=MadeUp.VALUES)
def target_in_input(evidence: Evidence) -> Iterator[Fault]:
    for seen in (seen for seen in evidence.of(TargetInInput) if not seen.is_drawn):
        name = seen.source if seen.place is None else f"{seen.source}[:, {', '.join(map(str, seen.place))}]"
        yield Fault(
            f"the target is among the inputs, as `{name}`",
            at=seen.entry.at,
            label="it goes into the model here" if seen.entry.layer else "the input has the target in it",
            notes=("it equals the target in every sample, and the prediction depends on it",),
            related=_wording.at(seen.target, "the target is taken here"),
            help="leave it out of what the model reads",
            severity=Severity.WARNING,
        )
