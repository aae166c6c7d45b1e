"""A real GPU and the CPU give different outputs or gradients for the same weights and inputs.

## Why it matters
Rounding differs between devices, but not by this much: either a kernel is wrong, or the code takes another branch
there, or it depends on something that rounding decides, such as the sign of an eigenvector or the difference of two
nearly equal numbers. The finding names the first operation that differs. It needs real hardware, and is a warning.

## Example
    variance = (x * x).mean(-1) - x.mean(-1) ** 2

## Instead
    variance = x.var(-1, correction=0)
"""

import math
from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.precision import Disagreement
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule


@rule(Family.DEVICE, rests_on=MadeUp.VALUES)
def device_disagreement(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(Disagreement):
        doer = seen.reached
        if seen.first:
            doer = f"the backward of `{seen.first.title}`" if seen.in_backward else f"`{seen.first.title}`"
        amount = f"by {seen.difference:.1%}" if math.isfinite(seen.difference) else "in its shape, NaN or Inf"
        yield Fault(
            f"{doer} differs between {seen.reference} and {seen.device}",
            at=seen.first.at if seen.first else None,
            label="the first result beyond the tolerance" if seen.first else "",
            notes=(f"{seen.reached} differs {amount}, and the tolerance is {seen.tolerance:.1%}",),
            help="use a form that is stable under rounding; if the kernel is at fault, run it on the CPU",
            severity=Severity.WARNING,
        )
