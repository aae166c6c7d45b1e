"""The data already holds NaN before the model sees it.

## Why it matters
No change to the model cures that. Under `check` it is a note, since the file may plant it on purpose: the values are
replaced, so that the model's own faults can still be found.

## Example
    x = torch.tensor([[1.0, float("nan")]])

## Instead
    x = torch.tensor([[1.0, float("nan")]]).nan_to_num()
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.numerics import NonFiniteInput
from torchdoctor.records.report import Family, Fault, Severity
from torchdoctor.rules import rule


@rule(Family.NUMERICS)
def non_finite_input(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(NonFiniteInput):
        yield Fault(
            f"the input `{seen.name}` already holds NaN",
            at=seen.at,
            label=f"{seen.count:,} of {seen.total:,} values",
            help="drop or fill those values before they reach the model",
            severity=Severity.NOTE,
        )
