"""A float64 tensor reaches mps, which has no such type.

## Why it matters
NumPy makes float64 by default, and `torch.from_numpy` keeps it. One such buffer makes `.to("mps")` fail.

## Example
    self.register_buffer("bands", torch.from_numpy(bands))

## Instead
    self.register_buffer("bands", torch.from_numpy(bands).float())
"""

from collections.abc import Iterator

from torchdoctor.records.device import Refusal
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _mends, _wording, rule


@rule(Family.DEVICE, rests_on=MadeUp.AXES)
def mps_float64(evidence: Evidence) -> Iterator[Fault]:
    for refusal in evidence.of(Refusal):
        if refusal.kind == "float64":
            yield Fault(
                refusal.detail,
                at=refusal.cause or refusal.operation.at,
                label="this is float64",
                related=_wording.at(refusal.operation, "{} puts it on mps"),
                help=refusal.remedy,
                for_any_input=True,
                mends=_mends.in_float32(refusal.cause or refusal.operation.at),
            )
