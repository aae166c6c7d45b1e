"""A step's output depends on later steps of the input, in a model that means to look only backwards.

## Why it matters
The model reads the answer. Its loss falls further than an honest model's, and what it generates is nonsense, since the
future is not there when it is used. A model is taken to look only backwards if its targets are its next inputs, if it
has a triangular mask, or if it pads a convolution on one side. Both modes are tried, with and without an optional
padding mask. It is a note where a separate encoder reads the sequence, where the mask is behind a switch, and for the
slight leak through batch norm's statistics in a convolutional network.

## Example
    scores.masked_fill(ahead, float("-inf"))

## Instead
    scores = scores.masked_fill(ahead, float("-inf"))
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Operation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.proofs import Grid
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, _mends, rule

_EVIDENCE = {
    "targets": "the targets of this loss are the next inputs",
    "mask": "the causal mask comes from here",
    "idle mask": "this causal mask is never applied",
    "optional mask": "this causal mask was not applied",
    "convolution": "a convolution is made one-sided here",
}
_MASK_FIRST = "set the scores of later steps to `-inf`, before the softmax"
_CAUSES = {
    "dropped": ("{} returns the masked scores, and they are dropped", "assign its result"),
    "late": ("the mask comes after the softmax, whose sum has the future in it", _MASK_FIRST),
    "misapplied": (
        "this mask lets later steps through",
        "check its side and its diagonal. True hides a step in `masked_fill` and nn.MultiheadAttention, and keeps it "
        "in `scaled_dot_product_attention`; a float mask is added to the scores",
    ),
    "softmax": ("{} sums over later steps", "take the softmax along the keys, which are the last axis"),
    "attention": ("{} attends to every step", "give it the causal mask on every path, combined with any padding mask"),
    "convolution": (
        "{} takes in later steps",
        "pad `(kernel_size - 1) * dilation` steps on the left, and none on the right",
    ),
    "recurrence": (
        "{} carries later steps back",
        "use `bidirectional=False`, and a state that is not made from the same steps",
    ),
    "batch norm": ("{} takes its statistics over all the steps", "normalise each step alone, as nn.LayerNorm does"),
    "norm": (
        "{} takes its statistics over all the steps",
        "normalise each step alone, as nn.LayerNorm over the channels does",
    ),
    "other": ("{} is the first to bring in later steps", "use only the steps so far, as `cumsum` does"),
}


@dataclass(frozen=True)
class FutureLeak(Observation):
    evidence: Literal["targets", "mask", "idle mask", "optional mask", "convolution"]
    shown_at: Span | None
    first: Operation | None = None
    how: str = "other"
    grid: Grid | None = None
    in_training: bool = False  # and not in eval mode
    in_eval: bool = False  # and not in training
    argument: str = ""  # an optional one, which makes the difference
    is_supplied: bool = False
    has_encoder: bool = False


@rule(Family.LEAK, rests_on=MadeUp.AXES)
def future_leak(evidence: Evidence) -> Iterator[Fault]:
    for leak in evidence.of(FutureLeak):
        assert leak.first and leak.grid
        label, cure = _CAUSES[leak.how]
        when = " in training mode" if leak.in_training else " in eval mode" if leak.in_eval else ""
        if leak.argument:
            when = f" when `{leak.argument}` is {'given' if leak.is_supplied else 'left out'}"
        is_called = leak.how in ("attention", "misapplied")  # a mask is an argument of the call
        yield Fault(
            f"later steps of `{leak.grid.source}` change the outputs of earlier ones{when}",
            at=leak.first.at if is_called else leak.first.cause,
            label=label.replace("{}", f"`{leak.first.title}`"),
            related=(Related(leak.shown_at, _EVIDENCE[leak.evidence]), Related(leak.first.at, "it is called here")),
            help=cure,
            severity=Severity.ERROR if leak.evidence in ("targets", "mask") and not leak.argument else Severity.WARNING,
            meant=_intent.of_future(leak.evidence, leak.how, leak.has_encoder),
            grid=leak.grid,
            mends=_mends.assigned(leak.first.at) if leak.how == "dropped" else (),
        )
