"""Two ranks disagree on which collective comes next.

## Why it matters
Each waits for the other, until a timeout that is ten minutes long with NCCL, and the error names no line. A rank has
skipped a backward, has more batches than another, or is alone in an `if` with a collective in it. The run is ended as
the second rank gets there. Only the default process group is followed.

## Example
    if rank == 0:
        dist.all_reduce(total)

## Instead
    dist.all_reduce(total)
    if rank == 0:
        print(total)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.rules import rule


@dataclass(frozen=True)
class Collective(Observation):
    rank: int
    name: str  # "end" where the script has returned
    elements: int
    at: Span | None

    def __str__(self) -> str:
        what = {"end": "has come to its end", "backward": "averages its gradients"}.get(
            self.name, f"enters `{self.name}`"
        )
        return f"rank {self.rank} {what}" + (f" ({self.elements:,} values)" if self.elements else "")


@dataclass(frozen=True)
class CollectiveMismatch(Observation):
    one: Collective
    other: Collective


@rule(Family.DISTRIBUTED)
def collective_mismatch(evidence: Evidence) -> Iterator[Fault]:
    for seen in list(evidence.of(CollectiveMismatch))[:1]:
        # A barrier, or the end, is where the others rightly wait.
        odd, waiting = sorted((seen.one, seen.other), key=lambda each: (each.name == "end", each.name == "barrier"))
        yield Fault(
            "the ranks disagree on a collective, and would hang",
            at=odd.at,
            label=str(odd),
            notes=() if waiting.at and waiting.at != odd.at else (str(waiting),),
            related=(Related(waiting.at, str(waiting)),),
            help="have every rank take the same path: decide with `all_reduce`, and give each as many batches",
        )
