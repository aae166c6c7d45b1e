"""Composite operators that CUDA runs as one kernel, which saves less for backward."""

from typing import Any

import torch
from torch import Tensor

from torchdoctor.worker import compat
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.weightless import work
from torchdoctor.worker.weightless.cuda.results import fill


def dropout(data: Tensor, chance: float, training: bool) -> Any:
    """`native/Dropout.cpp`: the mask is boolean, where the CPU's has the input's type."""
    return torch.native_dropout(data, chance, training)[0] if training and 0 < chance < 1 else NotImplemented


def rms_norm(data: Tensor, shape: list[int], weight: Tensor | None = None, epsilon: float | None = None) -> Any:
    """`native/layer_norm.cpp`."""
    if data.is_complex() or (weight is not None and weight.dtype != data.dtype):
        return NotImplemented
    return _RmsNorm.apply(data.contiguous(), weight, len(shape), epsilon or torch.finfo(torch.float32).eps)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, data: Tensor, weight: Tensor | None, rank: int, epsilon: float) -> Tensor:
        output, scales = torch.empty_like(data), data.new_empty(data.shape[:-rank], dtype=torch.float32)

        def compute() -> list[Tensor]:
            squares = data.float().square().mean(list(range(-rank, 0)), keepdim=True)
            return [data * (squares + epsilon).rsqrt() * (1 if weight is None else weight)]

        fill([output], tensors_in((data, weight)), compute)
        work.kernels.note("reduce", work.size_of((data, output)))
        context.save_for_backward(data, weight, scales)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with compat.functions_off():
            inputs, gradient = context.saved_tensors[:2], gradient.contiguous()
            wanted = zip(inputs, context.needs_input_grad, strict=False)
            results = [torch.empty_like(tensor) if needed else None for tensor, needed in wanted]
            fill(tensors_in(results), tensors_in((gradient, *inputs)))
            work.kernels.note("reduce", 3 * work.size_of([gradient]))
            return (*results, None, None)
