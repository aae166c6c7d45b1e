"""A recurrent layer's output is changed in place, which works on the CPU and fails under cuDNN.

## Why it matters
cuDNN's backward needs the output of an LSTM, GRU or RNN unchanged. The CPU's does not, so the error about "an inplace
operation" appears only on the GPU.

## Example
    F.dropout(packed.data, p, self.training, inplace=True)

## Instead
    packed = packed._replace(data=F.dropout(packed.data, p, self.training))
"""

from collections.abc import Iterator

from torchdoctor.records.device import CudnnOutputChanged
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.gradient import InplaceBreak
from torchdoctor.rules import _mends, _wording, rule


@rule(Family.DEVICE)
def cudnn_output_changed(evidence: Evidence) -> Iterator[Fault]:
    everywhere = {broken.change.at for broken in evidence.of(InplaceBreak) if broken.change}
    for seen in evidence.of(CudnnOutputChanged):
        if seen.change.at in everywhere:
            continue
        yield Fault(
            f"cuDNN needs the output of `{seen.layer.title}` unchanged for backward",
            at=seen.change.at,
            label=f"`{seen.change.title}` changes it in place",
            related=_wording.at(seen.layer, "{} saves its output here, on cuda but not on the CPU"),
            help="drop `inplace=True` and keep the result; for a PackedSequence, "
            "`packed = packed._replace(data=dropout(packed.data))`",
            for_any_input=True,
            mends=_mends.out_of_place(seen.change),
        )
