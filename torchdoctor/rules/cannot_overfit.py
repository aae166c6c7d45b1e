"""The model cannot learn one small batch by heart, since its prediction does not depend on its input.

## Why it matters
What cannot fit three samples will not fit a data set. The model is trained for up to 30 steps on one batch, with its
own loss. Reaching half the loss of the best constant prediction is reported as proved. A failure is reported only with
its cause, which is the call after which every input gives the same values: a norm over one feature, dropout that keeps
nothing, or units that are all dead or saturated.

## Example
    self.head = nn.Sequential(nn.Linear(64, 1), nn.LayerNorm(1))

## Instead
    self.head = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 1))
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.numerics import Uninitialised
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _wording, rule
from torchdoctor.rules.signal_gain import Gain
from torchdoctor.rules.softmax_of_one import SoftmaxOfOne

_CURES = {
    "norm": "a norm over one value always gives 0: normalise before the layer that narrows to it",
    "dropout": "`p` is the share that is dropped, not the share that is kept",
    "dead": "its input lies wholly where it is flat: check the scale of the data and the layer's bias",
    "other": "this loses all that tells the samples apart: check its axis and its arguments",
}


@dataclass(frozen=True)
class CannotOverfit(Observation):
    collapse: Operation
    why: str
    first: float
    least: float
    steps: int


@rule(Family.LOSS, rests_on=MadeUp.VALUES)
def cannot_overfit(evidence: Evidence) -> Iterator[Fault]:
    if evidence.first(SoftmaxOfOne) or evidence.first(Gain) or evidence.first(Uninitialised):
        return
    for seen in evidence.of(CannotOverfit):
        yield Fault(
            "the model cannot learn one batch by heart: it predicts the same for every input",
            at=seen.collapse.cause,
            label=f"after `{seen.collapse.title}`, other inputs give the same values",
            notes=(
                f"in {seen.steps} steps on it, the loss went from {seen.first:.3g} to no less than {seen.least:.3g}",
            ),
            related=_wording.at(seen.collapse, "{} is called here"),
            help=_CURES[seen.why],
        )
