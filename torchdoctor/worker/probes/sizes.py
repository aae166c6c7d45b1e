"""What a model weighs, and what a training step on it holds at once."""

import torch
from torch import nn

from torchdoctor.records.common import Operation
from torchdoctor.records.memory import LargeTensor, Parameters
from torchdoctor.worker import channel, compat
from torchdoctor.worker.devices import violations
from torchdoctor.worker.loading.subject import Subject
from torchdoctor.worker.observers.repeats import Passes
from torchdoctor.worker.probes import stepping
from torchdoctor.worker.tracing import holdings, layers
from torchdoctor.worker.tracing.storages import operand
from torchdoctor.worker.tracing.tracer import tracer
from torchdoctor.worker.weightless.allocations import LargestTensors, Peak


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


def probe_step(subject: Subject) -> None:
    """Two steps of AdamW, since the optimizer's state is there only from the second."""
    channel.stage("sizing a training step")
    model, largest = subject.model.train(), LargestTensors()
    parameters = list(stepping.trainable(model).values())
    optimizer = torch.optim.AdamW(parameters, lr=0) if parameters else None
    with compat.functions_off():
        peak = Peak(holdings.state_of(model))
    try:
        with channel.held_back(), tracer.watching(peak), tracer.watching(largest):
            for _ in range(2):
                with tracer.watching(Passes()) as passes:
                    outputs = stepping.outputs_in(subject.forward())
                losses = [output.float().square().mean() for output in outputs if output.requires_grad]
                del outputs
                if losses:
                    sum(losses[1:], losses[0]).backward()
                if optimizer:
                    optimizer.step()
                    optimizer.zero_grad()
    finally:
        violations.forget()
        for seen in largest.seen():
            if not seen.is_weight:
                channel.send(seen)
    channel.send(peak.seen())
    if repeats := passes.steepest():
        channel.send(repeats)
