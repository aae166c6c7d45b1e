"""Dropout stays on after `model.eval()`.

## Why it matters
Predictions are then random and worse than they should be. `F.dropout` and `scaled_dot_product_attention` do not know
the module's mode unless they are told, and an `nn.Dropout` built inside forward is always in training mode. It is a
note when the call passes `training=True` itself, or the script draws several predictions for one input.

## Example
    x = F.dropout(x, 0.3)

## Instead
    x = F.dropout(x, 0.3, training=self.training)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.mode import DropoutInEval
from torchdoctor.rules import _intent, rule


@rule(Family.MODE)
def dropout_in_eval(evidence: Evidence) -> Iterator[Fault]:
    for dropout in evidence.of(DropoutInEval):
        if not dropout.operation.direct:
            remedy = "build the layer in `__init__`, so that `.eval()` reaches it"
        elif "attention" in dropout.operation.name:
            remedy = "pass `dropout_p=p if self.training else 0.0`"
        else:
            remedy = "pass `training=self.training`, or use `nn.Dropout`"
        yield Fault(
            "dropout stays on in eval mode",
            at=dropout.operation.at,
            label=f"drops {dropout.probability:.0%} of the values after `.eval()`",
            help=remedy,
            severity=Severity.WARNING,
            meant=_intent.of_dropout(dropout, evidence),
        )
