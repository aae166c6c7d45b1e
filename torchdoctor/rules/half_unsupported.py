"""An operation that runs in float32 is refused under autocast.

## Why it matters
Autocast hands float16 or bfloat16 tensors to code that was written for float32: a mask of -1e9 does not fit, a float32
buffer cannot be assigned into by index, and some operations have no such kernel. This is a note, unless the file uses
autocast in that dtype or `--autocast` asks for it.

## Example
    scores = scores.masked_fill(future, -1e9)

## Instead
    scores = scores.masked_fill(future, torch.finfo(scores.dtype).min)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.precision import HalfRefused
from torchdoctor.rules import _half_precision, _mends, rule


@rule(Family.NUMERICS)
def half_unsupported(evidence: Evidence) -> Iterator[Fault]:
    return (_half_precision.weighed(_describe(seen), seen.dtype, seen.asked_by) for seen in evidence.of(HalfRefused))


def _describe(seen: HalfRefused) -> Fault:
    operation = seen.operation
    return Fault(
        f"in {seen.dtype}, `{operation.title}` is refused",
        at=operation.at or (operation.layer.built if operation.layer else None),
        label=seen.detail,
        help=seen.remedy or _remedy(seen.detail),
        for_any_input=True,
        mends=_mends.lowest_mask_value(operation.at) if "without overflow" in seen.detail else (),
    )


def _remedy(detail: str) -> str:
    if "without overflow" in detail:
        return "take the constant from `torch.finfo(x.dtype)`"
    return "make the other tensor with `dtype=x.dtype`, or convert with `.float()` first"
