"""mps has no kernel for an operation, or not for these sizes.

## Why it matters
The model stops with "not currently implemented for the MPS device". The list comes from the installed torch's own
tables, and a newer torch may have the kernel, so this is a warning.

## Example
    nn.AdaptiveAvgPool2d(4)  # given 15 × 15

## Instead
    nn.AdaptiveAvgPool2d(5)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.rules import _refusals, rule


@rule(Family.DEVICE)
def mps_unsupported(evidence: Evidence) -> Iterator[Fault]:
    return _refusals.faults(evidence, "missing-kernel", Severity.WARNING)
