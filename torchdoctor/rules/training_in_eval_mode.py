"""A model is trained in eval mode.

## Why it matters
Dropout is off and batch norm's statistics stand still, so the model overfits or never adapts. Most often the first
validation calls `.eval()` and nothing switches back. Layers that are held in eval mode inside a model that is in
training mode are not reported. It is a note when `.eval()` is called for training alone, and for no validation.

## Example
    model.train()
    for epoch in range(epochs):
        train(model)
        validate(model)  # calls model.eval()

## Instead
    for epoch in range(epochs):
        model.train()
        train(model)
        validate(model)
"""

from collections.abc import Iterator

from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.fixes import Mend
from torchdoctor.records.loop import WrongMode
from torchdoctor.rules import _intent, rule
from torchdoctor.source import editing
from torchdoctor.source.code import LOOPS, calls_at
from torchdoctor.source.editing import mend


@rule(Family.MODE)
def training_in_eval_mode(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(WrongMode):
        if not seen.in_training_mode:
            yield Fault(
                f"`{seen.model}` is trained in eval mode",
                at=seen.at,
                label=f"{' and '.join(seen.layers)} {'acts' if len(seen.layers) == 1 else 'act'} as in evaluation",
                related=(
                    Related(seen.switched, "eval mode is set here, and not undone"),
                    Related(seen.used, "the weights are updated here"),
                ),
                help="call `.train()` at the start of every epoch",
                severity=Severity.WARNING,
                meant=_intent.of_mode(seen),
                mends=_in_training_mode(seen.at),
            )


def _in_training_mode(at: Span | None) -> Iterator[Mend]:
    """Before the loop of batches; or before each batch, if the evaluation is in that loop too."""
    for call in calls_at(at):
        loops = [loop for loop in call.around(*LOOPS) if loop.calls("backward") and not loop.calls("eval")]
        if model := call.of(call.node.func).path:
            for place in *loops[-1:], call.statement:
                yield from mend("train in training mode", editing.before(place, f"{model}.train()"))
