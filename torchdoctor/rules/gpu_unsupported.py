"""The GPU refuses an operation that the CPU accepts.

## Why it matters
CUDA cannot multiply integer matrices, a generator serves only its own device, and autocast forbids
`binary_cross_entropy`. None of that shows on a laptop.

## Example
    counts = adjacency.long() @ adjacency.long()

## Instead
    counts = adjacency.float() @ adjacency.float()
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.rules import _refusals, rule


@rule(Family.DEVICE)
def gpu_unsupported(evidence: Evidence) -> Iterator[Fault]:
    return _refusals.faults(evidence, "unsupported")
