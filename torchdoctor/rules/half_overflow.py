"""Under autocast a value leaves the range of float16 or bfloat16, and a NaN or Inf reaches an output or a gradient.

## Why it matters
float16 ends at 65504, and rounds what is below 3e-8 to zero, epsilons included. The finding names the first operation
that gives a NaN or Inf where float32 gives none. A gradient that GradScaler can bring back into range is not reported.
This is a note, unless the file uses autocast in that dtype or `--autocast` asks for it.

## Example
    scores = (query @ key.mT) / math.sqrt(width)

## Instead
    scores = (query / math.sqrt(width)) @ key.mT
"""

from collections.abc import Iterator
from dataclasses import replace

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.numerics import NonFinite, Uninitialised
from torchdoctor.records.precision import HalfNonFinite
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _half_precision, _non_finite, rule


@rule(Family.NUMERICS, rests_on=MadeUp.VALUES)
def half_overflow(evidence: Evidence) -> Iterator[Fault]:
    if evidence.first(Uninitialised):  # whatever was in that memory may be of any size
        return iter(())
    in_float32 = {seen.born.at for seen in evidence.of(NonFinite)}
    only_in_half = (found for found in evidence.of(HalfNonFinite) if found.seen.born.at not in in_float32)
    return (_half_precision.weighed(_describe(found), found.dtype, found.asked_by) for found in only_in_half)


def _describe(found: HalfNonFinite) -> Fault:
    fault = _non_finite.fault(found.seen, Severity.ERROR)
    limits = "ends at 65504, and an epsilon below 3e-8 is zero" if found.dtype == "float16" else "keeps under 3 digits"
    remedy = f"{found.dtype} {limits}: rescale first, or compute this with `.float()` under `autocast(enabled=False)`"
    doer = f"{'the backward of ' if found.seen.in_backward else ''}`{found.seen.born.title}`"
    return replace(fault, message=f"in {found.dtype}, {doer} is the first to give Inf or NaN", help=remedy)
