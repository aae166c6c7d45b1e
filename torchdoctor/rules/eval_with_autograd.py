"""Evaluation records a graph that no backward ever uses.

## Why it matters
`model.eval()` does not turn autograd off. Every activation is saved until the result is dropped, so validation can
need more memory than training, and whatever keeps a result keeps its graph. One call that saves under 16 MiB is a note.

## Example
    model.eval()
    loss = criterion(model(x), y)

## Instead
    model.eval()
    with torch.no_grad():
        loss = criterion(model(x), y)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.loop import UnusedGraph
from torchdoctor.records.units import MIB, format_size
from torchdoctor.rules import rule

COSTLY = 16 * MIB


@rule(Family.MEMORY)
def eval_with_autograd(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(UnusedGraph):
        yield Fault(
            f"`{seen.model}` is evaluated with autograd on",
            at=seen.at,
            label=f"keeps {format_size(seen.size)} for a backward that never comes",
            help="wrap the evaluation in `with torch.no_grad():`",
            severity=Severity.WARNING if seen.repeated or seen.size >= COSTLY else Severity.NOTE,
        )
