"""A layer with weights is built inside forward.

## Why it matters
Each call gets new random weights that no optimizer knows of, so the layer never learns, and the same input gives a
different answer every time. One that is built on the first call only is a warning: an optimizer made before that
call misses it.

## Example
    return nn.Linear(x.size(1), 10)(x)

## Instead
    self.head = nn.LazyLinear(10)  # in __init__
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.gradient import BuiltInForward
from torchdoctor.rules import rule


@rule(Family.GRADIENT)
def layer_in_forward(evidence: Evidence) -> Iterator[Fault]:
    for built in evidence.of(BuiltInForward):
        yield Fault(
            f"`{built.layer.kind}` is built inside forward",
            at=built.layer.built,
            label="a new one on every call, which no optimizer knows of"
            if built.every_call
            else "an optimizer made before the first call will miss it",
            help="build it in `__init__`; `nn.LazyLinear` and its kin work out their input size themselves",
            severity=Severity.ERROR if built.every_call else Severity.WARNING,
            for_any_input=True,
        )
