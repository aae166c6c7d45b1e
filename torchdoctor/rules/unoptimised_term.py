"""A term of the loss is computed, and never optimised.

## Why it matters
The total that is logged has it and the one that is differentiated does not, or it is added as a plain number. Nothing
fails, and the regulariser or the second task is simply not learned. A loss that is only logged, as a metric, is not
reported.

## Example
    loss = reconstruction + 0.1 * divergence.item()

## Instead
    loss = reconstruction + 0.1 * divergence
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.gradient import UnoptimisedTerm
from torchdoctor.rules import _mends, _wording, rule

_WORDS = {
    "cut": ("this takes its gradient away, before it is added", "add the tensor itself"),
    "unused": ("nothing uses this", "add it to the loss, or remove it"),
    "left out": ("this sum has it, and is not what is differentiated", "call `backward` on the sum"),
}


@rule(Family.LOSS)
def unoptimised_term(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(UnoptimisedTerm):
        label, cure = _WORDS[seen.how]
        yield Fault(
            f"a term of the loss, from `{seen.term.title}`, is never optimised",
            at=seen.lost.at,
            label=label,
            related=_wording.at(seen.term, "it is computed here"),
            help=cure,
            mends=_mends.uncut(seen.lost.at) if seen.how == "cut" else (),
            severity=Severity.WARNING,
        )
