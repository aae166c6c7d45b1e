"""Padding changes the result, though the model is told where the padding is.

## Why it matters
A sample's prediction then depends on the longest sample in its batch. Accuracy changes with the batch size, and a model
that was trained on padded batches is served single sequences. The model is told by a mask, by lengths, or by an id that
it tests for. It is a note if there is only a `padding_idx`, if the padding only reaches the margin of a convolution,
and if the last step is taken and nothing shows on which side you pad.

## Example
    pooled = states.mean(1)

## Instead
    pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, rule

_TOLD = {
    "mask": "`{}` marks it",
    "lengths": "`{}` gives the lengths",
    "id": "the model masks the id {}",
    "index": "its embedding has `padding_idx={}`",
}
_CURES = {
    "attention": "set the padding's scores to `-inf` before the softmax, and check which value of the mask hides",
    "recurrence": "give it the sequences through `pack_padded_sequence`",
    "last step": "take each sample's last real step, at `lengths - 1`",
    "margin": "zero the padding before each convolution",
    "pooling": "leave the padding out: for a mean, mask the values and divide by the number of real steps",
}


@dataclass(frozen=True)
class PaddingLeak(Observation):
    source: str
    told: str
    by: str
    first: Operation
    kind: str
    pads: int
    change: float
    side_is_known: bool


@rule(Family.LEAK, rests_on=MadeUp.AXES)
def padding_leak(evidence: Evidence) -> Iterator[Fault]:
    for leak in evidence.of(PaddingLeak):
        yield Fault(
            f"padding in `{leak.source}` changes the result, though {_TOLD[leak.told].format(leak.by)}",
            at=leak.first.at,
            label=f"`{leak.first.title}` is the first to take it in",
            notes=(f"{leak.pads} steps of padding moved the output by {leak.change:.2g} of its largest value",),
            help=_CURES[leak.kind],
            severity=Severity.WARNING,
            meant=_intent.of_padding(leak.told, leak.kind, leak.side_is_known),
        )
