"""The optimizer steps while the model is being evaluated.

## Why it matters
The model learns from its validation data, whose scores then flatter it. It comes of one function that serves both
phases, or of a loop that was copied. `model.eval()` does not stop learning.

## Example
    loss.backward()
    optimizer.step()

## Instead
    if training:
        loss.backward()
        optimizer.step()
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.rules import rule


@dataclass(frozen=True)
class StepInEvaluation(Observation):
    stepped: Span | None
    called: Span | None
    loader: Span | None
    has_backward: bool


@rule(Family.OPTIMIZER)
def step_in_evaluation(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(StepInEvaluation):
        yield Fault(
            "the optimizer steps during evaluation",
            at=seen.stepped,
            label="the model learns from batches that it is given in eval mode"
            if seen.has_backward
            else "this applies the last gradients, or the momentum, again",
            related=(
                Related(seen.called, "the model is called here"),
                Related(seen.loader, "the batches come from here"),
            ),
            help="step only in training, and evaluate under `torch.no_grad()`",
            severity=Severity.WARNING,
        )
