"""A new classifier's loss is far above that of a guess.

## Why it matters
With `n` classes it should start near `ln n`. Far above that, the model is confidently wrong, and its first steps go on
shrinking its logits, if they do not diverge. The usual causes are an output layer that shares the weights of an
nn.Embedding, whose scale is 1, and an initialisation that ignores the layer's width. It is reported from four times
the loss of a guess, and 8 above it.

## Example
    self.head.weight = self.tokens.weight

## Instead
    self.head.weight = self.tokens.weight
    nn.init.normal_(self.tokens.weight, std=0.02)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.numerics import Uninitialised
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, _wording, rule
from torchdoctor.rules.signal_gain import Gain


@dataclass(frozen=True)
class FirstLoss(Observation):
    loss: Operation
    scores: Operation
    initialised: Span | None
    value: float
    chance: float
    is_tied: bool
    is_cosine: bool


@rule(Family.LOSS, rests_on=MadeUp.VALUES)
def first_loss(evidence: Evidence) -> Iterator[Fault]:
    if evidence.first(Uninitialised) or evidence.first(Gain):
        return
    for seen in evidence.of(FirstLoss):
        shared = "these scores come from an embedding's weights" if seen.is_tied else "this makes the scores so large"
        yield Fault(
            f"the first loss is {seen.value:.3g}, where a guess would give {seen.chance:.2g}",
            at=seen.initialised or seen.scores.at,
            label=shared,
            related=(*_wording.at(seen.loss, "{} is taken here"), *_wording.at(seen.scores, "{} makes the scores")),
            help="draw the last layer's weights with a std near 0.02, and scale the inputs to about 1",
            severity=Severity.WARNING,
            meant=_intent.of_first_loss(seen.is_cosine, evidence),
        )
