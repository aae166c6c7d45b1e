"""The signal vanishes or explodes as it goes through the layers.

## Why it matters
If a change of input is multiplied by less than 1e-5 on its way through, the output is the same for every sample, and
the gradients that come back are as small: the loss stays at chance. If by more than 1,000, the first steps diverge. It
comes of an initialisation that ignores the layers' width, or of a deep stack with no normalisation and no skip
connections. Loaded weights are not judged.

## Example
    nn.init.normal_(layer.weight, std=0.01)

## Instead
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.numerics import Uninitialised
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, rule

SHOWN = 8
_SKIP = "add normalisation or skip connections"
_CURES = dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d"), f"use `nn.init.kaiming_normal_`, or {_SKIP}")
_CURES["sigmoid"] = f"a sigmoid passes on a quarter of a change at most: take ReLU or GELU, or {_SKIP}"


@dataclass(frozen=True)
class Gain(Observation):
    strongest: Operation
    initialised: Span | None
    gains: tuple[float, ...]  # after each layer


@rule(Family.LOSS, rests_on=MadeUp.VALUES)
def signal_gain(evidence: Evidence) -> Iterator[Fault]:
    if evidence.first(Uninitialised):
        return
    for seen in evidence.of(Gain):
        stride = -(-len(seen.gains) // SHOWN)
        series = ", ".join(f"{gain:.1g}" for gain in seen.gains[::stride])
        is_chosen = seen.initialised not in (None, seen.strongest.cause)
        cure = _CURES.get(
            seen.strongest.name, "scale it down, or normalise its result" if seen.gains[-1] > 1 else _SKIP
        )
        yield Fault(
            f"the signal {'vanishes' if seen.gains[-1] < 1 else 'explodes'} over {len(seen.gains)} layers",
            at=seen.initialised if is_chosen else seen.strongest.cause,
            label="the weights get their scale here" if is_chosen else f"`{seen.strongest.title}` does the most to it",
            notes=(f"a change of input, after {'each layer' if stride == 1 else f'every {stride} layers'}: {series}",),
            related=(Related(seen.strongest.cause, "one of the layers is built here"),),
            help=cure,
            severity=Severity.WARNING,
            meant=_intent.of_gain(evidence),
        )
