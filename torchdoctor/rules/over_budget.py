"""A training step needs more memory than `--gpu` or `--gpu-memory` allows.

## Why it matters
A step holds the weights, their gradients, the optimizer's state and every activation that backward needs. No one
tensor has to be large for their sum to run out of memory.

## Example
    torchdoctor check model.py --input "f32[512,3,224,224]" --gpu-memory 8GiB

## Instead
    torchdoctor check model.py --input "f32[32,3,224,224]" --gpu-memory 8GiB
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.memory import StepPeak
from torchdoctor.records.report import Family, Fault
from torchdoctor.records.units import format_size
from torchdoctor.rules import rule
from torchdoctor.rules.oversized_tensor import oversized


@rule(Family.MEMORY)
def over_budget(evidence: Evidence) -> Iterator[Fault]:
    peak, budget = evidence.first(StepPeak), evidence.options.budget
    if peak and budget and peak.size > budget and not oversized(evidence):
        yield Fault(
            f"a training step needs {format_size(peak.size)}, and the budget is {format_size(budget)}",
            at=peak.reached.at if peak.reached else None,
            label=f"short by {format_size(peak.size - budget)}",
            notes=("simulated cuda, with AdamW",),
            help="use a smaller batch with gradient accumulation, mixed precision, or activation checkpointing",
        )
