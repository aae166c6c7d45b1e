"""Saving the model, building it again and loading gives other outputs.

## Why it matters
Something that the output depends on is not in `state_dict`: a random matrix in a plain attribute or in a buffer with
`persistent=False`, or a statistic that training keeps in a Python number. Everything works until the checkpoint is
loaded in another process. The model is built again from its constructor's arguments, under another seed.

## Example
    self.register_buffer("directions", torch.randn(2, 64), persistent=False)

## Instead
    self.register_buffer("directions", torch.randn(2, 64))
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.records.gradient import CarriedGraph
from torchdoctor.records.state import Trace
from torchdoctor.rules import _mends, rule
from torchdoctor.source import editing
from torchdoctor.source.code import calls_at
from torchdoctor.source.editing import mend

_CURES = {
    "buffer": "register it without `persistent=False`",
    "tensor": "keep it with `register_buffer`, which `state_dict` saves",
    "value": "keep it in a buffer, or save it through `get_extra_state` and `set_extra_state`",
    "refused": "create it in the constructor, at the size that it will have",
}


@dataclass(frozen=True)
class ReloadDiffers(Observation):
    attribute: str
    set_at: Span | None
    kind: str
    change: float = 0


@rule(Family.STATE)
def reload_differs(evidence: Evidence) -> Iterator[Fault]:
    carried = {trace.attribute for trace in evidence.of(Trace)}
    for seen in evidence.of(ReloadDiffers):
        if seen.attribute in carried or evidence.first(CarriedGraph):
            continue
        is_refused = seen.kind == "refused"
        moved = f"built again and loaded, its output moved by {seen.change:.2g} of its largest value"
        yield Fault(
            f"a new model cannot load this one's checkpoint, since forward makes or resizes `{seen.attribute}`"
            if is_refused
            else f"`{seen.attribute}` is not saved, so a model that is loaded gives other outputs",
            at=seen.set_at,
            label="a new model does not have this" if is_refused else "this is not in `state_dict`",
            notes=() if is_refused else (moved,),
            help=_CURES[seen.kind],
            mends=_saved(seen),
            severity=Severity.WARNING,
        )


def _saved(seen: ReloadDiffers) -> Iterator[Mend]:
    if seen.kind == "tensor":
        yield from _mends.as_buffer(seen.set_at)
    for call in calls_at(seen.set_at) if seen.kind == "buffer" else ():
        edits = editing.without_keyword(call, "persistent")
        yield from mend("save the buffer", edits, keeps=Keeps.OUTPUTS, caution=_mends.NEW_KEYS)
