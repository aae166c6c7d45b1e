"""A loss compares a column of N with a row of N, so it averages all N × N pairs.

## Why it matters
Every prediction is compared with every target, and the best that the model can do is to predict the mean. torch warns
of this in its own losses, and says nothing of one that is written by hand. Pairs that the code asks for, by adding an
axis just there, are not reported.

## Example
    loss = ((model(x) - y) ** 2).mean()  # [N, 1] against [N]

## Instead
    loss = ((model(x).squeeze(1) - y) ** 2).mean()
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.loop import Broadcast
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _wording, rule


@rule(Family.BATCH, rests_on=MadeUp.AXES)
def loss_broadcast(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(Broadcast):
        first, second = seen.operands
        sources = (place for o in seen.operands for place in _wording.at(o.made, f"{o} comes from {{}}"))
        yield Fault(
            f"`{seen.operation.title}` broadcasts {first} against {second}",
            at=seen.operation.at,
            label=f"every sample meets every other: {' × '.join(map(str, seen.shape))} values",
            related=(*_wording.at(seen.reduced, "{} takes them all as one"), *sources),
            help="give both the same shape, with `.squeeze(-1)` on one or `.unsqueeze(-1)` on the other",
        )
