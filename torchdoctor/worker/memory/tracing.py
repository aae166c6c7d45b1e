"""Trace a model under the default loop, or as it generates."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from torchdoctor.records.allocations import Assumption, Pass, Traced, Work
from torchdoctor.records.reasons import CannotPlan
from torchdoctor.records.scenario import Scenario
from torchdoctor.records.units import MIB, format_size
from torchdoctor.worker import channel
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.memory import generation, transforms, workload
from torchdoctor.worker.memory.assumptions import Assumptions
from torchdoctor.worker.memory.transforms import adapters, parallel, tensor_parallel
from torchdoctor.worker.subject import axes
from torchdoctor.worker.subject.capacity import weight_bytes
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.tracing import holdings, layers
from torchdoctor.worker.tracing.tracer import tracer
from torchdoctor.worker.weightless.cuda.quantised import Packed
from torchdoctor.worker.weightless.recorder import Recorder
from torchdoctor.worker.weightless.work import kernels

LARGE_OUTPUT = 64 * MIB


def trace(model: nn.Module, inputs: Inputs, scenario: Scenario, steps: int, is_timed: bool = False) -> Traced:
    """The inputs have been through `axes.located`."""
    batch, recorder = scenario.batch or axes.batch_of(inputs), Recorder()
    assumptions = [] if scenario.generate else list(workload.assumptions(scenario, steps, batch))
    host_bytes, inputs = (
        weight_bytes(model),
        _resized(generation.prompt_of(inputs) if scenario.generate else inputs, scenario),
    )
    code = transforms.apply(model, scenario, assumptions.append)
    (count, size), is_quantised = weigh([model]), adapters.is_quantised(model)
    _spread(model, scenario, recorder, assumptions.append)
    gc.collect()
    with recorder.recording(), tracer.watching(Assumptions()) as implied, timing(is_timed):
        recorder.adopt(_in_moving_order(model))
        if scenario.gpus > 1 and scenario.strategy == "ddp" and scenario.trains and not scenario.offload:
            assumptions.append(parallel.replicate(model, recorder))
        on_device = inputs.changed(_moved)
        with channel.tolerating() as failed:
            if scenario.generate:
                generation.run(model, on_device, scenario, recorder, assumptions.append)
            elif (
                kept := workload.run(model, lambda: on_device.changed(_aliased), scenario, steps, recorder)
            ) > LARGE_OUTPUT:
                assumptions.append(
                    Assumption(f"a loop that holds the output through backward needs up to {format_size(kept)} more")
                )
        stopped = failures.reason(failed.pop()) if failed else None
        log = replace(recorder.log([model]), expandable=scenario.expandable_segments)
    assumptions += implied.assumptions()
    host_bytes = recorder.host_peak() * scenario.gpus if scenario.offload else size if is_quantised else host_bytes
    length = axes.length_of(inputs) if inputs.lead is not None and not inputs.lead.is_floating_point() else None
    work = None if scenario.offload else work_of(kernels.passes, batch, scenario.generate or length)
    return replace(
        with_traits(
            Traced(machine.kind, log, count, size, host_bytes, tuple(assumptions), implied.saw_bfloat16), [model]
        ),
        stopped=stopped,
        batch=batch,
        inputs=inputs.describe(),
        checkpointing=code,
        work=work,
        length=axes.length_of(inputs) if scenario.generate else None,
    )


def _spread(model: nn.Module, scenario: Scenario, recorder: Recorder, assume: Callable[[Assumption], None]) -> None:
    """Leave this rank's part of it on the device."""
    if scenario.strategy == "tp":
        assume(tensor_parallel.split(model, scenario.gpus))
    if scenario.shards_weights:
        assume(parallel.shard(model, scenario.gpus, scenario.offload == "parameters", recorder))
    if scenario.offload != "parameters":
        model.to(machine.kind)


@contextlib.contextmanager
def timing(is_wanted: bool) -> Iterator[None]:
    kernels.is_on = is_wanted and machine.kind == "cuda"
    with tracer.watching(kernels) if kernels.is_on else contextlib.nullcontext():
        yield


def work_of(passes: Sequence[Pass], samples: int | None, tokens_each: int | None) -> Work | None:
    tokens = samples * tokens_each if samples and tokens_each else None
    return Work(tuple(passes), samples, tokens) if passes and not kernels.has_unknown_kernels else None


def with_traits(traced: Traced, models: list[nn.Module]) -> Traced:
    """What the choice of remedies rests on."""
    parts = [part for model in models for part in model.modules()]
    return replace(
        traced,
        is_pretrained=any(hasattr(part, "from_pretrained") or layers.is_loaded(part) for part in parts),
        is_quantised=any(map(adapters.is_quantised, models)),
        has_adapters=any(hasattr(part, "lora_A") for part in parts),  # peft's name too
    )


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
    packed = [layer for model in models for layer in model.modules() if isinstance(layer, Packed)]
    count = sum(each.in_features * each.out_features - each.weight.numel() for each in packed)
    size = sum(weight.numel() * weight.element_size() for weight in (*weights, *(each.scales for each in packed)))
    return count + sum(weight.numel() for weight in weights), size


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
