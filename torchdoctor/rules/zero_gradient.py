"""A parameter, or a whole half, third or quarter of one, has a gradient of exactly zero at every step.

## Why it matters
It is in the graph, yet nothing that it does changes the output. A chunk of a fused projection that is never used, a
softmax over an axis of size 1, and reading only the last step of a bidirectional RNN all do this.

## Example
    key, value = self.to_key_value(x).chunk(2, dim=-1)
    value = key.view(shape)

## Instead
    key, value = self.to_key_value(x).chunk(2, dim=-1)
    value = value.view(shape)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.gradient import ZeroGradient
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, _wording, rule
from torchdoctor.rules.dead_initialisation import DeadInitialisation


@rule(Family.GRADIENT, rests_on=MadeUp.VALUES)
def zero_gradient(evidence: Evidence) -> Iterator[Fault]:
    dead = {weight for seen in evidence.of(DeadInitialisation) for weight in seen.weights}
    for zero in (zero for zero in evidence.of(ZeroGradient) if not dead.issuperset(zero.weights)):
        names, last = _wording.names(zero.weights), zero.weights[-1]
        if zero.blocked_by and not zero.part:
            yield Fault(
                f"`{zero.blocked_by.name}` is frozen at zero, so the gradient of {names} is always zero",
                at=zero.blocked_by.built,
                label="it starts at zero, and has `requires_grad=False`",
                help="let it learn too: check the condition that picks the parameters to train",
                severity=Severity.WARNING,
            )
            continue
        if zero.part:
            remedy = "one piece of this result is never used: check each name that it is split into"
        elif all("_reverse" in weight.name for weight in zero.weights):
            remedy = "at the last step the reverse direction has seen one input: read its state at step 0, or `h_n`"
        else:
            remedy = "follow its result to where it stops mattering: a softmax over one value, a product with zero"
        yield Fault(
            f"{zero.part} of {names} never learns" if zero.part else f"the gradient of {names} is always zero",
            at=zero.used or last.built,
            label="that part of the result is never used" if zero.part else "this makes no difference to the output",
            related=(Related(last.built, f"`{last.name}` is made here"),),
            help=remedy,
            severity=Severity.WARNING,
            meant=_intent.of_zero_gradient(zero, evidence),
        )
