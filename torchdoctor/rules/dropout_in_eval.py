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

from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.records.mode import DropoutInEval
from torchdoctor.rules import _intent, rule
from torchdoctor.source import editing
from torchdoctor.source.code import calls_at
from torchdoctor.source.editing import mend, ref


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
            mends=_only_in_training(dropout.operation.at),
        )


def _only_in_training(at: Span | None) -> Iterator[Mend]:
    for call in (call for call in calls_at(at) if call.this):
        mode, layer = f"{call.this}.training", call.of(call.node.func)
        if "attention" in call.callee and (rate := call.argument(4, "dropout_p")):
            edits = editing.wrapped(rate, "", f" if {mode} else 0.0")
        elif layer.callee.startswith("Dropout") and len(call.node.args) == 1:  # built on the spot
            rate = layer.argument(0, "p")
            function = ref(f"torch.nn.functional.{layer.callee.lower()}")
            arguments = call.of(call.node.args[0]).text, *([rate.text] if rate else []), f"training={mode}"
            edits = editing.replaced(call, f"{function}({', '.join(arguments)})")
        else:
            edits = editing.with_argument(call, "training", mode, 2) if "dropout" in call.callee else None
        yield from mend("drop values only in training", edits, keeps=Keeps.OUTPUTS)
