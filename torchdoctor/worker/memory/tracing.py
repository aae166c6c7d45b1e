"""Trace a model under the default loop."""

import gc
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from torchdoctor.records.allocations import Traced
from torchdoctor.records.reasons import CannotPlan
from torchdoctor.records.scenario import Scenario
from torchdoctor.worker import channel
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.memory import transforms, workload
from torchdoctor.worker.memory.assumptions import Assumptions
from torchdoctor.worker.memory.transforms import parallel
from torchdoctor.worker.subject import axes
from torchdoctor.worker.subject.capacity import weight_bytes
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.tracing import holdings
from torchdoctor.worker.tracing.tracer import tracer
from torchdoctor.worker.weightless.recorder import Recorder


def trace(model: nn.Module, inputs: Inputs, scenario: Scenario, steps: int) -> Traced:
    """The inputs have been through `axes.located`."""
    host_bytes, batch = weight_bytes(model), scenario.batch or axes.batch_of(inputs)
    inputs, code = _resized(inputs, scenario), transforms.apply(model, scenario)
    count, size = weigh([model])
    assumptions, recorder = list(workload.assumptions(scenario, steps, batch)), Recorder()
    is_sharded = scenario.gpus > 1 and scenario.strategy == "fsdp"
    if is_sharded:
        assumptions.append(parallel.shard(model, scenario.gpus, recorder))
    model.to(machine.kind)
    gc.collect()
    with recorder.recording(), tracer.watching(Assumptions()) as implied:
        recorder.adopt(_in_moving_order(model))
        if scenario.gpus > 1 and not is_sharded and not scenario.inference:
            assumptions.append(parallel.replicate(model, recorder))
        on_device = inputs.changed(_moved)
        with channel.tolerating() as failed:
            workload.run(model, lambda: on_device.changed(_aliased), scenario, steps, recorder)
        stopped = failures.reason(failed.pop()) if failed else None
        log = recorder.log([model])
    assumptions += implied.assumptions()
    traced = Traced(machine.kind, log, count, size, host_bytes, tuple(assumptions), implied.saw_bfloat16)
    return replace(traced, stopped=stopped, batch=batch, inputs=inputs.describe(), checkpointing=code)


def _resized(inputs: Inputs, scenario: Scenario) -> Inputs:
    """The inputs of one forward."""
    if scenario.seq_len:
        if axes.length_of(inputs) is None:
            raise CannotPlan("--seq-len needs ids of two axes or features of three: give other sizes with --input")
        inputs = axes.with_length(inputs, scenario.seq_len)
    if scenario.batch or scenario.accumulate > 1:
        if inputs.batch_axis is None:
            raise CannotPlan('the inputs have no batch axis: give one, as in --input "f32[B=8,10]"')
        batch = scenario.batch or axes.batch_of(inputs) or 1
        inputs = axes.with_batch(inputs, -(-batch // scenario.accumulate))
    if scenario.dtype:
        dtype = getattr(torch, scenario.dtype)
        inputs = inputs.changed(lambda _, tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    return inputs


def weigh(models: list[nn.Module]) -> tuple[int, int]:
    """The number of parameters, and their bytes."""
    weights = {id(w): w for model in models for w in model.parameters() if not nn.parameter.is_lazy(w)}.values()
    return sum(weight.numel() for weight in weights), sum(weight.numel() * weight.element_size() for weight in weights)


def _in_moving_order(module: nn.Module) -> Iterator[torch.Tensor]:
    """As `Module.to` allocates them, which decides how they share segments."""
    for child in module.children():
        yield from _in_moving_order(child)
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    yield from (tensor for tensor in own if not nn.parameter.is_lazy(tensor))
    yield from (value for _, value in holdings.plain_attributes(module) if isinstance(value, torch.Tensor))


def _aliased(_: str, tensor: torch.Tensor) -> torch.Tensor:
    """A model may change its inputs in place, which would tie one step's graph to the next."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _moved(_: str, tensor: torch.Tensor) -> torch.Tensor:
    """One batch stays on the device throughout, as each of a real loop's does until the next replaces it."""
    return tensor.detach().to(machine.kind, copy=True).requires_grad_(tensor.requires_grad)
