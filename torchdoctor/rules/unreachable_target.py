"""The last activation confines the output to a range that the loss needs it to leave.

## Why it matters
A sigmoid cannot give the negative values of a normalised image, nor a ReLU a negative price change. The loss levels off
high, and the activation saturates, which stops its gradient. A classifier whose logits come from tanh or ReLU can never
be sure, or never rule a class out. Targets that `randn` made get a note, since they may only be there for their shape.

## Example
    loss = F.mse_loss(self.decoder(z).sigmoid(), (images - 0.13) / 0.31)

## Instead
    loss = F.mse_loss(self.decoder(z), (images - 0.13) / 0.31)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, _mends, _wording, rule


@dataclass(frozen=True)
class Unreachable(Observation):
    activation: Operation
    loss: Operation
    low: float
    high: float
    share: float = 0  # of the targets, that lie outside
    targets: tuple[float, float] | None = None  # None for classes
    is_noise: bool = False


@rule(Family.LOSS, rests_on=MadeUp.VALUES)
def unreachable_target(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(Unreachable):
        confined = f"`{seen.activation.title}` keeps it between {seen.low:g} and {seen.high:g}".replace(
            "between 0 and inf", "at 0 or above"
        )
        yield Fault(
            f"{seen.share:.0%} of the targets lie outside what the output can reach"
            if seen.targets
            else f"`{seen.loss.title}` expects raw scores, and gets ones that are confined",
            at=seen.activation.cause,
            label=confined,
            notes=("the targets run from {:.3g} to {:.3g}".format(*seen.targets),) if seen.targets else (),
            related=_wording.at(seen.loss, "{} takes it here"),
            help="remove the activation" + (", or scale the targets to its range" if seen.targets else ""),
            severity=Severity.ERROR if seen.targets else Severity.WARNING,
            meant=_intent.of_targets(seen.is_noise),
            mends=_mends.without_activation(seen.activation, "the output is no longer confined to that range"),
        )
