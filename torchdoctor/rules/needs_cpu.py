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
from dataclasses import replace

from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.rules import _refusals, rule
from torchdoctor.source import editing
from torchdoctor.source.code import calls_at
from torchdoctor.source.editing import mend


@rule(Family.DEVICE)
def needs_cpu(evidence: Evidence) -> Iterator[Fault]:
    return (replace(fault, mends=_on_the_cpu(fault.at)) for fault in _refusals.faults(evidence, "needs-cpu"))


def _on_the_cpu(at: Span | None) -> Iterator[Mend]:
    for call in calls_at(at):
        tensor = call.argument(1, "lengths") if call.callee == "pack_padded_sequence" else call.argument(0)
        if tensor:
            yield from mend("bring it to the CPU", editing.followed_by(tensor, ".cpu()"), keeps=Keeps.LOSSES)
