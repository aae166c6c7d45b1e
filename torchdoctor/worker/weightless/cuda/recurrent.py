"""Recurrent layers on cuDNN. `native/cudnn/RNN.cpp` gives the tensors; the library is closed about its two buffers.

The reserve follows the sizes reported in pytorch issue 2895, and the workspace is taken to hold one layer's gates.
"""

from typing import Any

import torch
from torch import Tensor

from torchdoctor.worker import compat
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.weightless.cuda.results import fill

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_RESERVED_STATES = {"lstm": 6, "gru": 7, "rnn_tanh": 2, "rnn_relu": 2}  # for each step and layer, its output included


def on_cudnn(kind: str, packed: bool, *args: Any) -> Any:
    if not torch.backends.cudnn.enabled:
        return NotImplemented
    data, state, weights = args[0], tensors_in([args[1 + packed]]), args[2 + packed]
    _, layers, _, training, both_ways, *batch_first = args[3 + packed :]
    units = data.shape[:-1].numel() * state[-1].shape[-1] * (1 + both_ways)
    reserve = units * (_RESERVED_STATES[kind] * layers - 1) if training else 0

    def compute() -> list[Tensor]:
        wide = compat.tree_map(lambda v: v.float() if isinstance(v, Tensor) and v.is_floating_point() else v, args)
        results = list(getattr(torch, kind)(wide[0].clone(), *wide[1:]))  # the copy is on the host: the usual kernel
        return [results[0].transpose(0, 1) if any(batch_first) else results[0], *results[1:]]

    steps_first = data.transpose(0, 1) if any(batch_first) else data
    sizes = units * GATES[kind], reserve, state[0].shape[-1] * (1 + both_ways)
    output, *final = _Recurrent.apply(sizes, compute, len(state), steps_first, *state, *weights)
    return (output.transpose(0, 1) if any(batch_first) else output, *final)


class _Recurrent(torch.autograd.Function):
    """The simulator's own node, which comes after this one, holds the output."""

    @staticmethod
    def forward(context: Any, sizes: tuple[int, int, int], compute: Any, states: int, *inputs: Tensor) -> Any:
        (context.workspace, reserved, width), data = sizes, inputs[0].contiguous()
        results = [data.new_empty((*data.shape[:-1], width)), *map(torch.empty_like, inputs[1 : 1 + states])]
        workspace, reserve = data.new_empty(context.workspace), data.new_empty(reserved)
        del workspace
        fill(results, inputs, compute)
        context.save_for_backward(reserve, *inputs)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with compat.functions_off():
            _, *inputs = context.saved_tensors
            copies = inputs[0].contiguous(), gradients[0].contiguous()
            results = [tensor.new_empty(tensor.shape) for tensor in inputs]
            inputs[0].new_empty(context.workspace)
            fill(results, [*copies, *inputs])
            return (None, None, None, *results)
