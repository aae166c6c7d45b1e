"""Memory climbs with each repeat inside one forward. It is no leak.

## Why it matters
Autograd saves the activations of every pass through a layer until backward has used them, so a loop that reuses its
layers costs as much as that many separate layers. The memory comes back after each step. This is a note, given from
1 MiB in all, so that nobody hunts for a leak that is not there.

## Example
    for _ in range(7):
        x = self.block(x)

## Instead
    for _ in range(7):
        x = checkpoint(self.block, x, use_reentrant=False)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.memory import Growth, Iterations, Repeats
from torchdoctor.records.units import MIB, format_size
from torchdoctor.rules import rule


@rule(Family.MEMORY)
def activation_growth(evidence: Evidence) -> Iterator[Fault]:
    repeats, iterations = evidence.first(Repeats), evidence.first(Iterations)
    if not repeats or not iterations or evidence.first(Growth) or repeats.count * repeats.bytes_each < MIB:
        return
    if len(iterations.tensor_bytes) > 1 and iterations.tensor_bytes[-1] == iterations.tensor_bytes[-2]:
        yield Fault(
            f"no leak: each repeat saves {format_size(repeats.bytes_each)} of activations for backward",
            at=repeats.at,
            label=f"{repeats.count} repeats, {format_size(repeats.count * repeats.bytes_each)} in all",
            notes=(f"memory is flat across iterations, at {format_size(iterations.tensor_bytes[-1])}",),
            help="if it does not fit, wrap each repeat in `torch.utils.checkpoint.checkpoint`, or use a smaller batch",
            severity=Severity.NOTE,
        )
