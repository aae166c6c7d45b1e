"""The training loop that is assumed for a model which comes without one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from torchdoctor.records.allocations import Assumption
from torchdoctor.records.scenario import STEPS, Scenario
from torchdoctor.records.units import count_of
from torchdoctor.worker.memory import optimizers
from torchdoctor.worker.memory.transforms import partitioned
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.step import Step, outputs_in
from torchdoctor.worker.weightless.recorder import Recorder
from torchdoctor.worker.weightless.work import kernels

MICRO_BATCHES = 2  # each later one repeats the second


def run(model: nn.Module, batch: Callable[[], Inputs], scenario: Scenario, steps: int, recorder: Recorder) -> int:
    """Gives the size of the output that it drops."""
    dropped = 0
    model.train(not scenario.inference)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = _optimizer(weights, scenario, recorder) if weights and not scenario.inference else None
    for _ in range(steps):
        kernels.passes.clear()  # the last step is the steady one
        for part in range(min(scenario.accumulate, MICRO_BATCHES)):
            with torch.set_grad_enabled(not scenario.inference):
                loss_of = (lambda _: None) if scenario.inference else _loss_of
                step = Step(model, batch(), loss_of, scenario.autocast)
                dropped = sum(each.numel() * each.element_size() for each in step.outputs[:2] if each.requires_grad)
                step.backward(keep_outputs=False)
                del step
            if scenario.accumulate > 1:
                kernels.end_pass(scenario.accumulate - 1 if part else 1)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        else:
            recorder.end_step()
        kernels.end_pass()
    return dropped


def _optimizer(weights: list[torch.Tensor], scenario: Scenario, recorder: Recorder) -> torch.optim.Optimizer:
    if partitioned.is_wanted(scenario):
        return partitioned.Partitioned(weights, scenario, recorder)
    return optimizers.make(scenario.optimizer, weights)


def _loss_of(output: Any) -> torch.Tensor | None:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(own, torch.Tensor) and own.numel() == 1 and own.requires_grad:
        return own
    losses = [
        (torch.view_as_real(tensor) if tensor.is_complex() else tensor).float().square().mean()
        for tensor in outputs_in(output)
        if tensor.requires_grad
    ]
    return sum(losses[1:], losses[0]) if losses else None


def assumptions(scenario: Scenario, steps: int, batch: int | None) -> Iterator[Assumption]:
    if scenario.inference:
        yield Assumption(f"{count_of(steps, 'forward')} in eval mode under `torch.no_grad()`, each output dropped")
        return
    yield Assumption(
        f"{count_of(steps, 'step')} of {optimizers.title(scenario.optimizer)}; the loss is the model's own, else "
        "`output.float().square().mean()`; the output is dropped before backward; `zero_grad()` follows the step"
    )
    if partitioned.is_wanted(scenario):
        yield partitioned.assumption(scenario)
    if steps < STEPS:
        yield Assumption("one step is too few to hold the optimizer's state and the activations together", "low")
    if scenario.accumulate > 1 and batch:
        yield Assumption(f"the batch of {batch:,} is split into micro-batches of {-(-batch // scenario.accumulate):,}")
