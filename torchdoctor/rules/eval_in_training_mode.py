"""A model is evaluated in training mode.

## Why it matters
`no_grad` does not switch modes. Dropout goes on dropping, so the score is noisy and too low, and batch norm learns its
statistics from the test data. A pass whose result goes into training, such as a teacher's, is not reported. Repeated
passes over one input, as in Monte Carlo dropout, get a note.

## Example
    with torch.no_grad():
        accuracy = (model(x).argmax(1) == y).float().mean()

## Instead
    model.eval()
    with torch.no_grad():
        accuracy = (model(x).argmax(1) == y).float().mean()
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.loop import WrongMode
from torchdoctor.rules import _intent, rule


@rule(Family.MODE)
def eval_in_training_mode(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(WrongMode):
        if seen.in_training_mode:
            yield Fault(
                f"`{seen.model}` is evaluated in training mode",
                at=seen.at,
                label=f"{' and '.join(seen.layers)} still {'acts' if len(seen.layers) == 1 else 'act'} as in training",
                related=(Related(seen.used, "the result is used here"), Related(seen.switched, "the mode is set here")),
                help="call `.eval()` before evaluating, and `.train()` before training goes on",
                severity=Severity.WARNING,
                meant=_intent.of_mode(seen),
            )
