"""The ranks train on the same samples.

## Why it matters
Averaging equal gradients gains nothing: the real batch is that of one GPU, and the others are paid for in vain. If each
rank only shuffles the whole set its own way, an epoch is as many times too long as there are ranks, which is a note.

## Example
    loader = DataLoader(data, 32, shuffle=True)

## Instead
    loader = DataLoader(data, 32, sampler=DistributedSampler(data))
"""

import itertools
from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.ranks import RankData
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, rule

MIN_BATCHES = 3


@rule(Family.DISTRIBUTED, rests_on=MadeUp.VALUES)
def same_samples(evidence: Evidence) -> Iterator[Fault]:
    if len(seen := list(evidence.of(RankData))) < 2:
        return
    first, second = seen[:2]
    pairs = list(zip(first.batches, second.batches, strict=False))
    same = sum(set(one) == set(other) for one, other in pairs)
    shared = set(itertools.chain(*first.batches)) & set(itertools.chain(*second.batches))
    is_alike = same >= max(len(pairs) / 2, min(MIN_BATCHES, len(pairs)))
    if pairs and (is_alike or (first.is_unsharded and len(shared) >= len(first.batches[0]))):
        yield Fault(
            "the ranks train on the same samples",
            at=first.at,
            label=f"ranks {first.rank} and {second.rank} had the same batch in {same} of {len(pairs)} steps"
            if is_alike
            else "each rank goes through the whole data set",
            help="give each rank its own share, as a DistributedSampler does; seed any random batches by the rank",
            severity=Severity.WARNING,
            meant=_intent.of_sharing(is_alike),
        )
