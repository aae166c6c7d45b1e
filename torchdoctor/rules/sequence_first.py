"""An attention or recurrent layer expects (steps, batch, features) and gets (batch, steps, features).

## Why it matters
`batch_first` is False by default. The shapes still fit, so nothing fails, but the layer attends or recurs across the
samples instead of along each one, and a NaN in one sample spreads to all. If the whole model is sequence-first and
nothing in the file says which axis is the batch, this is a note.

## Example
    self.attend = nn.MultiheadAttention(64, 4)

## Instead
    self.attend = nn.MultiheadAttention(64, 4, batch_first=True)
"""

from collections.abc import Iterator

from torchdoctor.records.batch import Mixing
from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.fixes import Mend
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _intent, rule
from torchdoctor.source import editing
from torchdoctor.source.code import calls_at
from torchdoctor.source.editing import mend


@rule(Family.BATCH, rests_on=MadeUp.AXES)
def sequence_first(evidence: Evidence) -> Iterator[Fault]:
    for mixing in evidence.of(Mixing):
        if not (mixing.sequence_first and mixing.first and (layer := mixing.first.layer)):
            continue
        if _intent.is_one_sequence(mixing, evidence):
            continue
        if meant := _intent.of_mixing(mixing, evidence):
            message, note = (
                f"`nn.{layer.kind}` treats axis 1 as the batch",
                "nothing shows which axis the data has it on",
            )
        else:
            message = f"`nn.{layer.kind}` is sequence-first, and its data is batch-first"
            note = f"axis 0 is the batch: {mixing.evidence}" if mixing.evidence else "no other axis behaves as a batch"
        yield Fault(
            message,
            at=layer.built or mixing.first.at,
            label="`batch_first` is False",
            notes=(note,),
            related=(Related(mixing.first.at, "it runs across axis 0 here, so each sample sees the others"),),
            help="for batch-first data, pass `batch_first=True`",
            meant=meant,
            mends=_batch_first(layer.built),
        )


def _batch_first(built: Span | None) -> Iterator[Mend]:
    for call in calls_at(built):
        yield from mend("pass `batch_first=True`", editing.with_argument(call, "batch_first", "True"))
