"""A model that looks only backwards is not trained to predict the next token.

## Why it matters
With labels that are never shifted it learns to copy its input, and its loss falls to nothing. With labels that the data
set and the model both shift, it learns the token after next, and generates nonsense from a loss that looks only a
little high. transformers' models shift the labels themselves.

## Example
    loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())

## Instead
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _wording, rule

_TARGETS = {0: "the token that it has just read", 2: "the token after next"}


@dataclass(frozen=True)
class LabelShift(Observation):
    loss: Operation
    taken: Operation | None
    source: str
    steps: int  # from the last token that a prediction has seen, to its target


@dataclass(frozen=True)
class ShiftInData(Observation):
    """The code that makes the training batches takes a slice from the second item on."""

    at: Span


@rule(Family.LOSS, rests_on=MadeUp.VALUES)
def label_shift(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(LabelShift):
        target = _TARGETS.get(
            seen.steps, "a token that it has already read" if seen.steps < 0 else f"the token {seen.steps} steps on"
        )
        in_data = evidence.first(ShiftInData) if seen.steps > 1 else None
        yield Fault(
            f"the model is trained to predict {target}",
            at=in_data.at if in_data else seen.loss.at,
            label="the labels are shifted twice"
            if seen.steps > 1
            else "the labels are not shifted"
            if not seen.steps
            else "the labels are shifted the wrong way",
            notes=(
                f"each target equals `{seen.source}` {seen.steps:+d} steps from the last that its prediction has seen",
            ),
            related=_wording.at(seen.taken, "they are shifted again here" if in_data else "the targets are taken here"),
            help="shift them once, either in the data or before the loss: step `t` is to predict step `t + 1`",
        )
