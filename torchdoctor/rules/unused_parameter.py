"""A layer is built and never used, or its result is thrown away.

## Why it matters
It is often a slip, such as calling `norm1` twice and `norm2` never. It also stops `DistributedDataParallel`, which
waits for every gradient. It is a note when other code refers to the layer, in a method or branch that did not run.

## Example
    self.norm(x)
    return self.head(x)

## Instead
    x = self.norm(x)
    return self.head(x)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.gradient import UnusedParameters
from torchdoctor.records.units import listing
from torchdoctor.rules import _intent, _wording, rule


@rule(Family.GRADIENT)
def unused_parameter(evidence: Evidence) -> Iterator[Fault]:
    dropped = [unused for unused in evidence.of(UnusedParameters) if unused.called]
    for unused in dropped[-1:]:  # the others mostly feed this one
        yield Fault(
            f"the result of `{unused.owner.name}` never reaches the output",
            at=unused.called,
            label="computed, then dropped",
            notes=(f"no gradient reached {_wording.names([weight for each in dropped for weight in each.weights])}",),
            related=(Related(unused.owner.built, "it is built here"),),
            help="use the result, or remove the layer",
            severity=Severity.WARNING,
            meant=_intent.of_unused(unused),
        )
    never_called = [unused for unused in evidence.of(UnusedParameters) if not unused.called]
    for unused in never_called:
        if not _intent.of_unused(unused):
            yield Fault(
                f"`{unused.owner.name}` is never used, so it never learns",
                at=unused.owner.built,
                label="nothing calls or reads it",
                help="use it in forward, or remove it",
                severity=Severity.WARNING,
            )
    if skipped := [unused for unused in never_called if _intent.of_unused(unused)]:
        yield Fault(
            f"{listing([unused.owner.name for unused in skipped])} got no gradient with these inputs",
            at=skipped[0].owner.built,
            label="only code that did not run uses it",
            help="if training does not use it either, remove it, or give DDP `find_unused_parameters=True`",
            severity=Severity.NOTE,
        )
