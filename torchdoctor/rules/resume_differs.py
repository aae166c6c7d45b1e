"""A run that is resumed does not start where the checkpoint was saved.

## Why it matters
Without Adam's moments the first steps are full-sized jolts. Without the scheduler the warm-up and the decay begin
again, and without the average it starts from random weights. Nothing fails, and a job that was pre-empted ends worse
than one that was not. If the script does not resume by itself, it is started a second time on its own checkpoint, as
far as its first update. A checkpoint of weights alone gets a note.

## Example
    torch.save({"model": model.state_dict(), "epoch": epoch}, path)

## Instead
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, path)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.rules import _intent, rule

_LOST = {
    "weights": "some of the weights are",
    "optimizer": "the optimizer's state is",
    "scheduler": "the scheduler's place is",
    "scaler": "the GradScaler's state is",
    "average": "the copy of the weights is",
}


@dataclass(frozen=True)
class ResumeDiffers(Observation):
    part: str
    saved: Span | None
    loaded: Span | None
    built: Span | None
    step: int
    may_be_saved: bool
    has_only_weights: bool


@rule(Family.STATE)
def resume_differs(evidence: Evidence) -> Iterator[Fault]:
    lost = sorted(evidence.of(ResumeDiffers), key=lambda seen: list(_LOST).index(seen.part))
    for seen in lost:
        others = [_LOST[each.part].rpartition(" ")[0] for each in lost if each.part != seen.part]
        yield Fault(
            f"{_LOST[seen.part]} lost when the run is resumed",
            at=seen.loaded if seen.may_be_saved else seen.saved,
            label="it is not restored from this" if seen.may_be_saved else "it is not in this checkpoint",
            notes=(
                f"the run was resumed from its own checkpoint of step {seen.step:,}",
                *(f"so is {other}" for other in dict.fromkeys(others)),
            ),
            related=(
                Related(seen.built, "it is built afresh here"),
                Related(seen.loaded, "the checkpoint is loaded here"),
            ),
            help="save its `state_dict()`, and restore it with `load_state_dict`",
            severity=Severity.WARNING,
            meant=_intent.of_resume(seen.part, seen.has_only_weights),
        )
