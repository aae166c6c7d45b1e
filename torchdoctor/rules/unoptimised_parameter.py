"""Parameters get a gradient at every step, and no optimizer holds them.

## Why it matters
They keep their random values while the rest of the model learns around them. The usual causes are an optimizer that
is given only part of the model, and a layer or model that is replaced after the optimizer was built. It is a note when
the part looks frozen on purpose: it is in eval mode, its weights were loaded, or it is a copy of a model that learns.

## Example
    optimizer = torch.optim.Adam(encoder.parameters())

## Instead
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.loop import Unoptimised
from torchdoctor.rules import _intent, _wording, rule


@rule(Family.GRADIENT)
def unoptimised_parameter(evidence: Evidence) -> Iterator[Fault]:
    # They all have one cause, which is the optimizer.
    for seen in sorted(evidence.of(Unoptimised), key=lambda seen: bool(_intent.of_unoptimised(seen)))[:1]:
        first, notes = seen.weights[0], []
        if seen.holds_others:
            notes.append("the loss reaches none of the optimizer's own parameters, so its steps change nothing")
        if meant := _intent.of_unoptimised(seen):
            remedy = "freeze them with `requires_grad_(False)`, which also saves computing their gradients"
        elif seen.built_later:
            remedy = "build the optimizer after the model is complete"
        else:
            remedy = "pass them to the optimizer too, or freeze them with `requires_grad_(False)`"
        yield Fault(
            f"nothing updates {_wording.names(seen.weights)}",
            at=seen.updater or first.built,
            label="built before they were" if seen.built_later else "they get gradients, and are left out here",
            notes=tuple(notes),
            related=(Related(first.built, f"`{first.name}` is made here"),),
            help=remedy,
            meant=meant,
        )
