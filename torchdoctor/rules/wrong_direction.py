"""An error is maximised, or an accuracy minimised, in choosing the best epoch.

## Why it matters
The worst checkpoint is the one that is kept, early stopping ends a run that is improving, and a plateau scheduler cuts
its rate as it does. What a number is comes from its value: it equals the mean or the sum of a loss, of a distance or of
the matches that the validation computed.

## Example
    ModelCheckpoint(monitor="val_loss", mode="max")

## Instead
    ModelCheckpoint(monitor="val_loss", mode="min")
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.fixes import Mend
from torchdoctor.rules import rule
from torchdoctor.source import editing
from torchdoctor.source.code import calls_at
from torchdoctor.source.editing import mend


@dataclass(frozen=True)
class WrongDirection(Observation):
    at: Span | None
    made: Span | None
    kind: str
    chooser: str


@rule(Family.STATE)
def wrong_direction(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(WrongDirection):
        taken, wanted = ("higher", "lower") if seen.kind == "error" else ("lower", "higher")
        yield Fault(
            f"{f'`{seen.chooser}`' if seen.chooser else 'this'} takes a {taken} {seen.kind} for a better one",
            at=seen.at,
            related=(Related(seen.made, f"the {seen.kind} is computed here"),),
            help=f"turn it round: {wanted} is better",
            severity=Severity.WARNING,
            mends=_turned_round(seen) if seen.chooser else (),
        )


def _turned_round(seen: WrongDirection) -> Iterator[Mend]:
    mode = "min" if seen.kind == "error" else "max"
    for call in calls_at(seen.at):
        edits = editing.with_argument(call, "mode", editing.quoted(call, mode), 1 if "Plateau" in call.callee else None)
        yield from mend(f"use the mode `{mode}`", edits)
