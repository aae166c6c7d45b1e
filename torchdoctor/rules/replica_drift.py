"""The ranks' copies of the model drift apart.

## Why it matters
Each rank then trains a model of its own, on its share of the data, and only one is saved. It comes of calling the model
inside DistributedDataParallel and not the wrapper, of a layer that is replaced after wrapping, of `no_sync()` around
the last batch too, or of gradients that are averaged by hand for weights that were never made equal.

## Example
    loss = criterion(wrapped.module(x), y)

## Instead
    loss = criterion(wrapped(x), y)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.ranks import RankWeights
from torchdoctor.rules import rule

MIN_STEPS = 3


def _histories(evidence: Evidence) -> Iterator[tuple[RankWeights, list[bool]]]:
    """For each model, whether two ranks' copies were equal at the start and after each update."""
    seen = list(evidence.of(RankWeights))
    for first in (each for each in seen if each.rank == seen[0].rank):
        twins = (
            each for each in seen if each.rank != first.rank and (each.model, each.form) == (first.model, first.form)
        )
        if twin := next(twins, None):
            agreed = [one == other for one, other in zip(first.checksums, twin.checksums, strict=False)]
            yield from [(first, agreed)] * (len(agreed) > MIN_STEPS)


def agree(evidence: Evidence) -> bool:
    histories = [agreed for _, agreed in _histories(evidence)]
    return bool(histories) and all(map(all, histories))


@rule(Family.DISTRIBUTED)
def replica_drift(evidence: Evidence) -> Iterator[Fault]:
    for seen, agreed in _histories(evidence):
        parted = agreed.index(False) if False in agreed else len(agreed)
        if len(agreed) - parted >= MIN_STEPS and not any(agreed[parted:]):  # local SGD brings them together again
            yield Fault(
                f"the ranks' copies of `{seen.model}` differ "
                + (f"from step {parted} on" if parted else "from the start"),
                at=seen.called,
                label="this goes past DistributedDataParallel, so no gradient is averaged" if seen.is_bypassed else "",
                help="call the wrapper, and not its `module`"
                if seen.is_bypassed
                else "wrap the model after its last change, and let the last backward of a step synchronise"
                if seen.is_wrapped
                else "wrap it in DistributedDataParallel, which makes the weights equal and averages the gradients",
                severity=Severity.WARNING,
            )
