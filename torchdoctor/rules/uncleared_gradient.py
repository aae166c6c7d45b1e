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

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.loop import Uncleared
from torchdoctor.rules import _wording, rule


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
        )
