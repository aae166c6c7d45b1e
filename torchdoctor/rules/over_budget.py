"""A training step needs more memory than `--gpu` or `--gpu-memory` allows.

## Why it matters
A step holds the weights, their gradients, the optimizer's state and every activation that backward needs. No one
tensor has to be large for their sum to run out of memory. The figure is that of `torchdoctor memplan`, so the
allocator's slack and the CUDA context count too.

## Example
    torchdoctor check model.py --input "f32[512,3,224,224]" --gpu-memory 8GiB

## Instead
    torchdoctor check model.py --input "f32[32,3,224,224]" --gpu-memory 8GiB
"""

from collections.abc import Iterator
from dataclasses import asdict

from torchdoctor.planning import judgement
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.memory import Growth, StepPeak
from torchdoctor.records.scenario import SCRIPT_STEPS
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.records.units import format_size
from torchdoctor.rules import rule
from torchdoctor.rules.oversized_tensor import oversized

_HELP = "use a smaller batch with gradient accumulation, mixed precision, or activation checkpointing"


@rule(Family.MEMORY, rests_on=MadeUp.SIZES)
def over_budget(evidence: Evidence) -> Iterator[Fault]:
    budget = evidence.options.budget
    if not budget or oversized(evidence):
        return
    leaks = any(growth.steps and growth.bytes_per_step for growth in evidence.of(Growth))  # its own rule says when
    plan, counted = judgement.of_evidence(evidence), evidence.first(StepPeak)
    if leaks and counted and counted.step > SCRIPT_STEPS:
        return
    if plan and plan.memory and plan.runs_out:
        parts = (f"{name.replace('_', ' ')} {format_size(n)}" for name, n in asdict(plan.memory.breakdown).items() if n)
        yield Fault(
            f"a training step needs {format_size(plan.memory.needed)}, and the budget is {format_size(budget)}",
            at=plan.runs_out.operation.at,
            label=f"short by {format_size(plan.short_by or 0)}",
            notes=(f"on simulated {plan.device}: {', '.join(parts)}",),
            help=f"{_HELP}; `torchdoctor memplan` tries each",
        )
    # `run` also counts its tensors, with the CPU's kernels, for the steps that come after the traced ones.
    elif counted and counted.size > budget and not (plan and plan.fits and counted.step <= SCRIPT_STEPS):
        yield Fault(
            f"a training step needs {format_size(counted.size)}, and the budget is {format_size(budget)}",
            at=counted.reached.at if counted.reached else None,
            label=f"short by {format_size(counted.size - budget)}",
            help=_HELP,
        )
