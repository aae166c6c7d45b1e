"""Attention is written by hand, where torch's fused kernel would do.

## Why it matters
The scores grow with the square of the sequence's length, and are written to memory several times over.
`scaled_dot_product_attention` gives the same result without storing them. Attention whose weights are returned, or
changed after the softmax, is not reported.

## Example
    y = (q @ k.transpose(-2, -1) / q.size(-1) ** 0.5).softmax(-1) @ v

## Instead
    y = F.scaled_dot_product_attention(q, k, v)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.units import count_of, format_size
from torchdoctor.rules import rule


@dataclass(frozen=True)
class ManualAttention(Observation):
    softmax: Operation
    shape: tuple[int, ...]
    count: int
    size: int


@rule(Family.SPEED)
def manual_attention(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(ManualAttention):
        yield Fault(
            "attention is written by hand",
            at=seen.softmax.at,
            label=f"scores of {list(seen.shape)}",
            notes=(f"{count_of(seen.count, 'call')} in a forward pass wrote {format_size(seen.size)} of scores",),
            help="use `F.scaled_dot_product_attention`",
            severity=Severity.NOTE,
        )
