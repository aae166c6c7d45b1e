"""Decoding a step from the cache gives another result than the full pass.

## Why it matters
Training and validation use the full pass, and look fine. Generation uses the cache, and is worse for no reason that
they show. The usual causes are positions that start again at 0, and a causal mask that is not moved along: with one
query, `is_causal=True` lets it see only the first key. Whatever forward returns is handed back through each of its
optional arguments, with and without an offset, and one way that matches is enough.

## Example
    positions = torch.arange(ids.size(1))

## Instead
    positions = torch.arange(seen, seen + ids.size(1))
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import rule


@dataclass(frozen=True)
class CacheMismatch(Observation):
    argument: str
    first: Operation
    steps: int
    change: float
    of_positions: bool  # the first value to differ depends on no input


@rule(Family.LEAK, rests_on=MadeUp.AXES)
def cache_mismatch(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(CacheMismatch):
        how = f"{seen.steps - 1} steps, then one more with `{seen.argument}`, against all {seen.steps} at once"
        yield Fault(
            "decoding from the cache gives another result than the full pass",
            at=seen.first.at,
            label=f"`{seen.first.title}` is the first to differ",
            notes=(f"{how}: the last output moved by {seen.change:.2g} of its largest value",),
            help="start positions and masks at the length of the cache"
            if seen.of_positions
            else "let the new step see all of the cache, in order, with each entry processed once",
        )
