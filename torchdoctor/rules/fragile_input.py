"""The model gives NaN for an input at the edge: zeros, a constant, or a row that is all padding.

## Why it matters
Sooner or later a batch holds a blank image, a silent clip or an empty sentence, and that one sample ruins the run. It
is a warning when the value is born in your own arithmetic, and a note inside one of torch's layers.

## Example
    direction = v / v.norm(dim=-1, keepdim=True)

## Instead
    direction = F.normalize(v, dim=-1)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.numerics import NonFinite
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _non_finite, rule


@rule(Family.NUMERICS, rests_on=MadeUp.VALUES)
def fragile_input(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(NonFinite):
        if seen.edge:
            own_arithmetic = seen.born.direct or (seen.mask and seen.mask.direct and "softmax" in seen.born.name)
            yield _non_finite.fault(seen, Severity.WARNING if own_arithmetic else Severity.NOTE)
