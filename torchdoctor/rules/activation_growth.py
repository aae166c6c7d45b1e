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
from torchdoctor.records.loop import RunSummary
from torchdoctor.records.memory import Growth, Iterations, Repeats
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.records.units import MIB, format_size
from torchdoctor.rules import rule


@rule(Family.MEMORY, rests_on=MadeUp.VALUES)
def activation_growth(evidence: Evidence) -> Iterator[Fault]:
    repeats, iterations, run = evidence.first(Repeats), evidence.first(Iterations), evidence.first(RunSummary)
    if not repeats or evidence.first(Growth) or repeats.count * repeats.bytes_each < MIB:
        return
    sizes = iterations.tensor_bytes if iterations else [step.size for step in run.steps if run.backwards] if run else ()
    if (len(sizes) > 1 and sizes[-1] == sizes[-2]) or (iterations and iterations.is_steady):
        yield Fault(
            f"no leak: each repeat saves {format_size(repeats.bytes_each)} of activations for backward",
            at=repeats.at,
            label=f"{repeats.count} repeats, {format_size(repeats.count * repeats.bytes_each)} in all",
            notes=(f"memory is flat across iterations, at {format_size(sizes[-1])}",),
            help="if it does not fit, wrap each repeat in `torch.utils.checkpoint.checkpoint`, or use a smaller batch",
            severity=Severity.NOTE,
        )
