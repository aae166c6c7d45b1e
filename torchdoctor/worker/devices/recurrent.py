"""What recurrent layers demand on an accelerator, and on cuDNN above all."""

import weakref
from typing import Any

import torch

from torchdoctor.records.device import CudnnOutputChanged
from torchdoctor.worker import channel, compat
from torchdoctor.worker.devices import moves, violations
from torchdoctor.worker.devices.machine import HOST, device_of, prevailing
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.events import Op, Origin
from torchdoctor.worker.tracing.storages import Facts, facts
from torchdoctor.worker.tracing.tracer import Observer, tracer

FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class _Outputs(Observer):
    """Remembers the first write to each output that cuDNN would have saved."""

    def __init__(self) -> None:
        self.first_write: weakref.WeakKeyDictionary[Facts, Origin | None] = weakref.WeakKeyDictionary()

    def watch(self, output: torch.Tensor) -> None:
        self.first_write[facts(output)] = None
        if self.ran not in tracer.listeners["ran"]:  # most models have no RNN, and need not pay for this
            tracer.add(self)

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if op.info.written and self.first_write:
            for known in map(facts, op.written()):
                if known in self.first_write and self.first_write[known] is None:
                    self.first_write[known] = op.origin


outputs = _Outputs()


class CudnnNode(torch.autograd.Function):
    """Stands where `_cudnn_rnn`'s node would, which saves its output (`derivatives.yaml`). The CPU's does not."""

    @staticmethod
    def forward(context: Any, training: bool, origin: Origin, *results: torch.Tensor) -> tuple[torch.Tensor, ...]:
        copies = tuple(result.clone() for result in results)
        context.training, context.origin = training, origin
        context.output, context.version = copies[0].detach(), compat.version(copies[0])
        outputs.watch(copies[0])
        return copies

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with compat.functions_off():
            if context.output is not None and compat.version(context.output) != context.version:
                change = outputs.first_write.get(facts(context.output)) or context.origin
                channel.send(CudnnOutputChanged(context.origin.describe(), change.describe()))
            context.output = None  # as a saved tensor is released
            if not context.training:
                detail = "cuDNN can run an RNN's backward only in training mode"
                violations.refuse("cudnn-eval", detail, "call `.train()` on the RNN first", origin=context.origin)
        return (None, None, *gradients)


def run(real: Any, *args: Any) -> Any:
    packed = not isinstance(args[3], bool)
    state, weights = tensors_in(args[1 + packed : 2 + packed]), tensors_in(args[2 + packed : 3 + packed])
    odd_weight = next((weight for weight in weights if device_of(weight) != device_of(args[0])), weights[0])
    named = [("input", args[0]), *(("state", part) for part in state), ("weight", odd_weight)]
    device = prevailing(device_of(tensor) for _, tensor in named)
    for stray in named:  # `native/RNN.h`
        # A state that the layer made for itself only follows its input.
        if device_of(stray[1]) != device and facts(stray[1]).origin is not violations.current_origin():
            violations.mismatch(named, stray)
    if packed:
        check_batch_sizes(args[1])
    on_cudnn = device.startswith("cuda") and torch.backends.cudnn.enabled
    if on_cudnn and torch.is_autocast_enabled("cuda"):  # `cudnn/AutocastRNN.cpp`: always to float16
        args = compat.tree_map(_to_half, args)
    results = moves.run_unjudged(real, args, device)
    if on_cudnn and results[0].requires_grad:
        return CudnnNode.apply(args[6 + packed], violations.current_origin(), *results)
    return results


def check_batch_sizes(sizes: torch.Tensor) -> None:
    if device_of(sizes) != HOST:
        violations.refuse("needs-cpu", "`batch_sizes` must be on the CPU", "move only the sequence's data", sizes)


def _to_half(value: Any) -> Any:
    return value.half() if isinstance(value, torch.Tensor) and value.dtype in (torch.float32, torch.bfloat16) else value
