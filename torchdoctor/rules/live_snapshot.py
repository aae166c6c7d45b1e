"""The "best" weights are the live ones.

## Why it matters
`state_dict()` returns the model's own tensors, and neither `dict.copy()` nor `best = model` copies them. They go on
changing with every step, so what is restored or saved at the end is the last epoch, and early stopping does nothing.

## Example
    best = model.state_dict()

## Instead
    best = copy.deepcopy(model.state_dict())
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.fixes import Mend
from torchdoctor.rules import rule
from torchdoctor.source import editing
from torchdoctor.source.code import code_at
from torchdoctor.source.editing import mend, ref


@dataclass(frozen=True)
class LiveSnapshot(Observation):
    at: Span | None
    used: Span | None
    is_model: bool = False


@rule(Family.STATE)
def live_snapshot(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(LiveSnapshot):
        yield Fault(
            "the weights that are kept here go on changing with the model",
            at=seen.at,
            label="this is another name for the model" if seen.is_model else "these are the model's own tensors",
            related=(Related(seen.used, "by here they are the latest"),),
            help="keep `copy.deepcopy` of it",
            severity=Severity.ERROR if seen.used else Severity.WARNING,
            mends=_copied(seen.at),
        )


def _copied(at: Span | None) -> Iterator[Mend]:
    for code in code_at(at):
        kept = code if code.callee == "state_dict" or not code.assigned else code.assigned[1]
        whole = kept.parent.parent if kept.parent.parent.callee == "copy" else kept  # a shallow one
        if isinstance(kept.node, ast.expr):
            yield from mend("keep a copy", editing.replaced(whole, f"{ref('copy.deepcopy')}({kept.text})"))
