"""Trace a model under the default loop, and send the log."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from torchdoctor.records.allocations import Assumption, Traced
from torchdoctor.records.scenario import Scenario
from torchdoctor.worker import channel
from torchdoctor.worker.devices.machine import HOST, machine
from torchdoctor.worker.loading import failures, vocabulary
from torchdoctor.worker.loading.inputs import Inputs
from torchdoctor.worker.loading.subject import weight_bytes
from torchdoctor.worker.sizing import loop, resizing
from torchdoctor.worker.tracing import holdings
from torchdoctor.worker.weightless.recorder import Recorder


def trace(model: nn.Module, inputs: Inputs, scenario: Scenario, steps: int) -> Traced:
    host_bytes = weight_bytes(model)
    axis = resizing.batch_axis(model, inputs)
    batch = scenario.batch or resizing.batch_of(inputs, axis)
    if scenario.seq_len:
        inputs = resizing.with_length(inputs, axis, scenario.seq_len)
    if scenario.batch or scenario.accumulate > 1:
        inputs = resizing.with_batch(inputs, axis, -(-(batch or 1) // scenario.accumulate))
    if scenario.dtype:
        dtype = getattr(torch, scenario.dtype)
        model.to(dtype)
        inputs = inputs.changed(lambda _, tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    model.to(machine.kind)
    gc.collect()
    recorder = Recorder().start()
    recorder.adopt(_in_moving_order(model))
    assumptions = [loop.described(scenario, steps)]
    try:
        loop.run(model, _feeder(model, inputs, recorder), scenario, steps, recorder)
    except (Exception, SystemExit) as error:
        channel.debug(error)
        assumptions.append(Assumption(f"the trace stopped early: {failures.summary(error)}", "low", open_ended=True))
    recorder.stop()
    weights = [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
    count, size = sum(weight.numel() for weight in weights), sum(w.numel() * w.element_size() for w in weights)
    return Traced(
        machine.kind, recorder.log([model]), count, size, host_bytes, tuple(assumptions), batch, inputs.describe()
    )


def _in_moving_order(module: nn.Module) -> Iterator[torch.Tensor]:
    """As `Module.to` allocates them, which decides how they share segments."""
    for child in module.children():
        yield from _in_moving_order(child)
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    yield from (tensor for tensor in own if not nn.parameter.is_lazy(tensor))
    yield from (value for _, value in holdings.plain_attributes(module) if isinstance(value, torch.Tensor))


def _feeder(model: nn.Module, inputs: Inputs, recorder: Recorder) -> Callable[[], Any]:
    """One batch, which stays on the device throughout, as each of a real loop's does until the next replaces it."""

    def moved(name: str, tensor: torch.Tensor) -> torch.Tensor:
        device = HOST if vocabulary.role_of(name) == "lengths" else machine.kind
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    batch = inputs.changed(moved)
    return lambda: batch.call(model)
