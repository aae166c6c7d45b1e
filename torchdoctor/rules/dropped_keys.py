"""`load_state_dict(strict=False)` drops weights that the model needs.

## Why it matters
Their names do not match, most often because of a `module.` or `_orig_mod.` in front, or a layer that was renamed. The
model keeps its random weights, and nothing says so. A head that is new, of another size or left out is not reported.

## Example
    model.load_state_dict(saved, strict=False)

## Instead
    model.load_state_dict({name.removeprefix("module."): value for name, value in saved.items()})
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.records.units import count_of
from torchdoctor.rules import rule


@dataclass(frozen=True)
class DroppedKeys(Observation):
    at: Span | None
    missing: tuple[str, ...]
    keys: int
    wanted: str
    offered: str


@rule(Family.STATE, rests_on=MadeUp.VALUES)
def dropped_keys(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(DroppedKeys):
        yield Fault(
            f"{len(seen.missing):,} of the model's {count_of(seen.keys, 'tensor')} are not loaded",
            at=seen.at,
            label="`strict=False` hides it",
            notes=(f"the model has `{seen.wanted}`, and the checkpoint `{seen.offered}`",),
            help="rename the keys, and load with `strict=True`",
            severity=Severity.WARNING,
        )
