"""The data already holds NaN before the model sees it.

## Why it matters
No change to the model cures that. Under `check` it is a note, since the file may plant it on purpose: the values are
replaced, so that the model's own faults can still be found. Under `run` it is an error once it reaches the loss
or the weights.

## Example
    x = torch.tensor([[1.0, float("nan")]])

## Instead
    x = torch.tensor([[1.0, float("nan")]]).nan_to_num()
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.numerics import NonFiniteInput
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule


@rule(Family.NUMERICS, rests_on=MadeUp.VALUES)
def non_finite_input(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(NonFiniteInput):
        yield Fault(
            f"{f'the input `{seen.name}`' if seen.name else 'the data'} already holds {seen.value}",
            at=seen.at,
            label=f"{seen.count:,} of {seen.total:,} values" if seen.total else "",
            notes=(f"at step {seen.step} it reaches {seen.reached}",) if seen.reached else (),
            related=(Related(seen.used, "it is used here"),),
            help="drop or fill those values before they reach the model",
            severity=Severity.ERROR if seen.reached else Severity.NOTE,
        )
