"""Changing one sample changes the outputs of the others, in eval mode.

## Why it matters
A prediction then depends on what else is in the batch: accuracy changes with the batch size, and one NaN spoils every
sample. The usual causes are a softmax or mean over axis 0, and a `view` where a `transpose` was meant. A model
that is given links between its samples, scores every pair, or picks samples by their index mixes by design, and gets a
note.

## Example
    weights = scores.softmax(dim=0)

## Instead
    weights = scores.softmax(dim=1)
"""

from collections.abc import Iterator

from torchdoctor.records.batch import Mixing
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, _mends, rule


@rule(Family.BATCH, rests_on=MadeUp.AXES)
def batch_mixing(evidence: Evidence) -> Iterator[Fault]:
    for mixing in evidence.of(Mixing):
        if mixing.sequence_first:
            continue
        first = mixing.first
        built = first.layer.built if first and first.layer and first.layer.builtin else None
        notes = [f"replacing one sample moved the others' outputs by up to {mixing.change:.2g}"] * bool(mixing.change)
        if mixing.evidence:
            notes.append(f"we know which axis is the batch because {mixing.evidence}")
        yield Fault(
            "samples in a batch influence one another",
            at=first.at if first else None,
            label=f"`{first.title}` is the first to mix them" if first else "",
            notes=tuple(notes),
            related=(Related(built, "the layer is built here"),),
            help="a reshape does not swap axes: use `transpose` or `permute`"
            if first and first.name in _intent.RESHAPES
            else "check which axis this works along: it should leave the batch axis alone",
            meant=_intent.of_mixing(mixing, evidence),
            mends=_mends.along(first, (-1, 1)),
        )
