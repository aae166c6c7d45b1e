"""What a model weighs, and what a training step on it holds at once."""

from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Operation
from torchdoctor.records.memory import LargeTensor, Parameters
from torchdoctor.records.reasons import Gap
from torchdoctor.records.scenario import AS_WRITTEN, STEPS
from torchdoctor.worker import channel, compat
from torchdoctor.worker.devices import violations
from torchdoctor.worker.memory import tracing
from torchdoctor.worker.probes.repeats import Passes
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.storages import operand
from torchdoctor.worker.tracing.tracer import tracer
from torchdoctor.worker.weightless.allocations import LargestTensors


def weigh(model: nn.Module) -> None:
    parameters = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
    channel.send(Parameters(sum(p.numel() for p in parameters), sum(p.nbytes for p in parameters if not p.is_sparse)))
    named = [*model.named_parameters(), *model.named_buffers()]
    named = [(name, t) for name, t in named if not nn.parameter.is_lazy(t) and t.layout == torch.strided]
    if named:
        name, tensor = max(named, key=lambda pair: pair[1].nbytes)
        owner = model.get_submodule(name.rpartition(".")[0])
        made = Operation(name, layers.weight(model, name).built, layers.describe(owner))
        with compat.functions_off():
            channel.send(LargeTensor(operand(tensor, name), tensor.nbytes, made, is_weight=True))


class _LastForward(Passes):
    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not compat.in_backward():
            if not tracer.running.modules:
                super().__init__()
            super().entering(module, args, kwargs)


def probe_step(subject: Subject) -> None:
    """The trace that `memplan` would make."""
    channel.stage("sizing a training step")
    with channel.held_back(), tracer.watching(LargestTensors()) as largest, tracer.watching(_LastForward()) as passes:
        traced = tracing.trace(subject.model, subject.inputs, AS_WRITTEN, STEPS)
    violations.forget()
    for seen in largest.seen():
        if not seen.is_weight:
            channel.send(seen)
    if traced.stopped:
        channel.send(Gap("probe-failed", detail="the sizing of a step", cause=traced.stopped, minor=True))
        return
    channel.send(traced)
    if repeats := passes.steepest():
        channel.send(repeats)
