"""Gradients are not cleared between steps, so each step applies all the earlier ones again.

## Why it matters
`backward()` adds to `.grad`. Left there, the sum grows with every batch, and training overshoots or diverges.
Accumulation, where several backward passes go into one step and are then cleared, is not reported.

## Example
    loss.backward()
    optimizer.step()

## Instead
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""

import ast
from collections.abc import Iterator

from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.records.loop import Uncleared
from torchdoctor.rules import _mends, _wording, rule
from torchdoctor.source import editing
from torchdoctor.source.code import LOOPS, calls_at
from torchdoctor.source.editing import mend


@rule(Family.GRADIENT)
def uncleared_gradient(evidence: Evidence) -> Iterator[Fault]:
    by_step = {seen.stepped: seen for seen in evidence.of(Uncleared)}
    for seen in by_step.values():
        yield Fault(
            "gradients are not cleared between steps",
            at=seen.backward,
            label="adds to gradients that a step has already applied",
            notes=(f"in {seen.stale_steps} of {seen.steps} steps, for {_wording.names(seen.weights)}",),
            related=(Related(seen.stepped, "the step applies the whole sum"),),
            help="set each `.grad` to None after the update"
            if seen.by_hand
            else "call the optimizer's `zero_grad()` once for every `step()`",
            mends=_cleared(seen.stepped),
        )


def _cleared(stepped: Span | None) -> Iterator[Mend]:
    """After the step. Where they are cleared now and then, it may be the step that is misplaced."""
    for step in calls_at(stepped):
        tests = (test for loop in list(step.around(*LOOPS))[:1] for test in loop.within(ast.If))
        if any(test.calls("zero_grad") and not test.holds(step) for test in tests):
            continue
        if optimizer := _mends.optimizer_of(step):
            edits = editing.after(_mends.end_of_step(step), f"{optimizer.text}.zero_grad()")
            yield from mend("clear the gradients after each step", edits, keeps=Keeps.OUTPUTS)
