"""Gradients are clipped at the wrong moment.

## Why it matters
Under a GradScaler they are still multiplied by the loss scale, so clipping leaves them some 65,000 times too small.
After the step, or before backward, it does nothing, and the spike that it was to catch goes through. Between the
batches of an accumulation, it shrinks the earlier ones again and again.

## Example
    scaler.scale(loss).backward()
    clip_grad_norm_(model.parameters(), 1.0)

## Instead
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    clip_grad_norm_(model.parameters(), 1.0)
"""

import ast
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.fixes import Mend
from torchdoctor.rules import _mends, rule
from torchdoctor.source import editing
from torchdoctor.source.code import calls_at
from torchdoctor.source.editing import mend

_BETWEEN = "clip between `backward` and `step`"
_WORDS = {
    "scaled": ("while they are still scaled", "call `scaler.unscale_(optimizer)` first"),
    "after": ("after the step has used them", _BETWEEN),
    "before": ("when there are none", _BETWEEN),
    "early": ("before they are complete", "clip once, after the last `backward` of the step"),
    "empty": ("of no parameters", "`parameters()` can be gone through only once: call it again here"),
}


@dataclass(frozen=True)
class MisplacedClipping(Observation):
    how: str
    at: Span | None
    stepped: Span | None
    limit: float
    scale: float | None


@rule(Family.OPTIMIZER)
def misplaced_clipping(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(MisplacedClipping):
        when, cure = _WORDS[seen.how]
        is_scaled = seen.how == "scaled" and seen.scale
        yield Fault(
            f"gradients are clipped {when}",
            at=seen.at,
            notes=(f"with a scale of {seen.scale:,.0f}, the real limit is {seen.limit / (seen.scale or 1):.2g}",)
            if is_scaled
            else (),
            related=(Related(seen.stepped, "the step is here"),),
            help=cure,
            mends=_between(seen),
            severity=Severity.WARNING if seen.how == "early" else Severity.ERROR,
        )


def _between(seen: MisplacedClipping) -> Iterator[Mend]:
    for clip, step in itertools.product(calls_at(seen.at), calls_at(seen.stepped)):
        if clip.scope != step.scope or not (optimizer := _mends.optimizer_of(step)) or not step.receiver:
            continue
        unscalings = [call.statement for call in clip.scope.calls("unscale_")]
        unscale = f"{step.receiver.text}.unscale_({optimizer.text})"
        if seen.how == "scaled":
            edits = [editing.before(clip.statement, unscale), *map(editing.removed, unscalings)]
            yield from mend("unscale the gradients first", *edits)
        elif seen.how != "empty" and all(test.holds(step) for test in clip.around(ast.If)):
            first = [editing.before(step.statement, unscale)] * (optimizer != step.receiver and not unscalings)
            moved = editing.before(step.statement, editing.with_comment(clip.statement))
            yield from mend("clip just before the step", editing.removed(clip.statement), *first, moved)
