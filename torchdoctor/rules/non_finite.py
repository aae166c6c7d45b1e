"""A NaN or Inf is born, in forward or in backward, and reaches an output or a gradient.

## Why it matters
One NaN in a gradient turns every weight to NaN at the next step, far from where it began. The finding names the first
operation that gave one from finite operands. Infinities that a mask writes, and values that are thrown away, are not
reported.

## Example
    distance = (gap * gap).sum(-1).sqrt()  # its gradient is infinite at 0

## Instead
    distance = ((gap * gap).sum(-1) + 1e-12).sqrt()
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.numerics import NonFinite
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _non_finite, rule


@rule(Family.NUMERICS, rests_on=MadeUp.VALUES)
def non_finite(evidence: Evidence) -> Iterator[Fault]:
    return (_non_finite.fault(seen, Severity.ERROR) for seen in evidence.of(NonFinite) if not seen.edge)
