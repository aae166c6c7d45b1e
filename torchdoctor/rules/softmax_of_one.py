"""A softmax is taken over an axis of size 1, so its result is constant.

## Why it matters
Every weight is 1: attention pooling becomes a plain sum, and a classifier always gives the same answer. The layer that
makes the score gets no gradient.

## Example
    weights = self.score(states).softmax(-1)

## Instead
    weights = self.score(states).softmax(1)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, _mends, rule


@dataclass(frozen=True)
class SoftmaxOfOne(Observation):
    softmax: Operation
    layer: Operation
    shape: tuple[int, ...]


@rule(Family.DATAFLOW, rests_on=MadeUp.SIZES)
def softmax_of_one(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(SoftmaxOfOne):
        yield Fault(
            f"`{seen.softmax.title}` is taken over an axis of size 1, so its result is constant",
            at=seen.softmax.cause,
            label=f"of a tensor of shape {list(seen.shape)}",
            related=(Related(seen.layer.cause, "this layer has one output"),),
            help="take it along the axis whose entries compete"
            if len(seen.shape) > 2
            else "for one score, use a sigmoid",
            meant=_intent.of_size(evidence, seen.layer),
            mends=_mends.along(seen.softmax, tuple(axis for axis, size in enumerate(seen.shape) if axis and size > 1)),
        )
