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

import itertools
from collections.abc import Iterator

from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.records.loop import UnusedGraph
from torchdoctor.records.units import MIB, format_size
from torchdoctor.rules import rule
from torchdoctor.source import editing
from torchdoctor.source.code import LOOPS, code_at
from torchdoctor.source.editing import mend, ref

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
            mends=_without_graph(seen.at, [other.at for other in evidence.of(UnusedGraph)]),
        )


def _without_graph(at: Span | None, alike: list[Span | None]) -> Iterator[Mend]:
    """The whole loop of the evaluation, or else the run of lines that have this fault."""
    for code in code_at(at):
        loops = [loop for loop in code.around(*LOOPS) if not loop.calls("backward", "step", "grad", "train")]
        faulty = {other.statement for place in alike for other in code_at(place)}
        runs = (list(run) for _, run in itertools.groupby(code.block, faulty.__contains__))
        for statements in *([loop] for loop in loops[-1:]), next(run for run in runs if code.statement in run):
            edits = editing.under(f"with {ref('torch.no_grad')}():", statements)
            yield from mend("evaluate under `torch.no_grad()`", edits, keeps=Keeps.LOSSES)
