"""An optimizer's steps change no weight, or it never steps.

## Why it matters
The loop runs and prints a loss, and the model stays as it was built. The gradients may be cleared before the step,
backward or `step()` may be missing, the learning rate may be zero, every parameter frozen, or the update go to a
copy. A schedule that warms up from zero is not reported.

## Example
    loss.backward()
    optimizer.zero_grad()
    optimizer.step()

## Instead
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""

import itertools
from collections.abc import Iterator

from torchdoctor.records.device import Unregistered
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.fixes import Mend
from torchdoctor.records.gradient import BuiltInForward
from torchdoctor.records.loop import IdleOptimizer
from torchdoctor.records.units import count_of
from torchdoctor.rules import _mends, rule
from torchdoctor.source import editing
from torchdoctor.source.code import calls_at
from torchdoctor.source.editing import mend

_REASONS = {
    "never-stepped": ("these gradients are never applied", "call the optimizer's `step()` after backward"),
    "no-backward": ("no backward has run, so there are no gradients", "call `loss.backward()` before the step"),
    "cleared": ("clears the gradients before they are applied", "clear them before backward, or after the step"),
    "zero-rate": ("its learning rate is 0", "check the rate, and any schedule that sets it"),
    "frozen": ("none of its parameters requires a gradient", "give it the parameters that are meant to learn"),
    "unreached": ("the loss reaches none of its parameters", "give it the parameters of the model that is run"),
    "stale": ("a copy, made once, is what the loss uses", "create the tensor on its device, or copy it in every step"),
    "rebound": ("makes a new tensor, and leaves the parameter alone", "update in place: `p -= ...` under `no_grad`"),
    "rounded": ("each update is too small for the weights' dtype", "raise the rate, or keep the weights in float32"),
}


@rule(Family.GRADIENT)
def idle_optimizer(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(IdleOptimizer):
        if seen.reason == "unreached" and (evidence.first(BuiltInForward) or evidence.first(Unregistered)):
            continue  # the loss reaches those in their place, and their own rules say so
        label, remedy = _REASONS[seen.reason]
        if seen.reason == "never-stepped":
            message = f"`{seen.kind}` never steps, in {count_of(seen.count, 'backward call')}"
        elif seen.reason == "stale":
            message = f"the steps of `{seen.kind}` never reach the loss"
        elif seen.reason == "rebound":
            message = "a hand-written update changes no weight"
        else:
            message = f"{count_of(seen.count, 'step')} of `{seen.kind}` changed no weight"
        yield Fault(
            message,
            at=seen.cause or (seen.stepped if seen.reason == "no-backward" else seen.built) or seen.stepped,
            label=label,
            related=(Related(seen.stepped, "it steps here"), Related(seen.built, "it is built here")),
            help=remedy,
            mends=_cleared_later(seen) if seen.reason == "cleared" else (),
            severity=Severity.WARNING if seen.reason in ("never-stepped", "rounded") else Severity.ERROR,
        )


def _cleared_later(seen: IdleOptimizer) -> Iterator[Mend]:
    for clearing, step in itertools.product(calls_at(seen.cause), calls_at(seen.stepped)):
        if clearing.scope == step.scope:
            moved = editing.after(_mends.end_of_step(step), editing.with_comment(clearing.statement))
            yield from mend("clear the gradients after the step", editing.removed(clearing.statement), moved)
