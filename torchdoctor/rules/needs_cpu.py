"""A tensor on the GPU goes to something that takes only CPU tensors.

## Why it matters
NumPy cannot read GPU memory, and the lengths of a packed sequence must stay on the CPU. Both work until the model
is moved.

## Example
    packed = pack_padded_sequence(x, mask.sum(1), batch_first=True)

## Instead
    packed = pack_padded_sequence(x, mask.sum(1).cpu(), batch_first=True)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.rules import _refusals, rule


@rule(Family.DEVICE)
def needs_cpu(evidence: Evidence) -> Iterator[Fault]:
    return _refusals.faults(evidence, "needs-cpu")
