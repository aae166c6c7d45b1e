"""A tensor that backward needs is changed in place.

## Why it matters
Backward fails with "one of the variables needed for gradient computation has been modified by an inplace operation",
and its traceback points at `loss.backward()`, not at the change. ReLU, sigmoid, tanh, softmax and exp all save their
output.

## Example
    y = torch.relu(self.conv(x))
    y += x

## Instead
    y = torch.relu(self.conv(x))
    y = y + x
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.gradient import InplaceBreak
from torchdoctor.rules import _mends, _wording, rule


@rule(Family.GRADIENT)
def inplace_breaks_backward(evidence: Evidence) -> Iterator[Fault]:
    for broken in evidence.of(InplaceBreak):
        culprit = broken.change or broken.needed_by
        needs = f"the backward of `{broken.needed_by.title}`" if broken.needed_by else "backward"
        yield Fault(
            f"{needs} needs a tensor that was changed in place",
            at=culprit.at if culprit else None,
            label=f"{broken.tensor} is overwritten here" if broken.change else "it is saved here",
            related=_wording.at(broken.needed_by, "{} saves it here"),
            help="make a new tensor instead: `y = y + x`, no `inplace=True`, or `.clone()` before the change",
            for_any_input=True,
            mends=_mends.out_of_place(broken.change),
        )
