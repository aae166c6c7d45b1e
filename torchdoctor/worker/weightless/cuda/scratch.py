"""Memory that a CUDA kernel takes for itself, where no dispatch mode can see it. Paths are under `ATen/native`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchdoctor.records.units import KIB, MIB
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.weightless import layouts

PRODUCTS = frozenset(("mm", "addmm", "bmm", "baddbmm", "addmm_", "baddbmm_", "mv", "addmv", "dot", "_addmm_activation"))


class Scratch(NamedTuple):
    """Bytes taken before the results are allocated, and after."""

    before: Sequence[int] = ()
    after: Sequence[int] = ()
    wanted: int = 0  # taken if there is room for it


def blas_workspace() -> int:
    """`ATen/cuda/CublasHandlePool.cpp`."""
    return 32 * MIB if machine.capability[0] in (9, 10, 12) else 8 * MIB + 128 * KIB


def _size(tensor: Tensor) -> int:
    return int(tensor.numel() * tensor.element_size())


def _copies(*tensors: Tensor, layout: torch.memory_format = torch.contiguous_format) -> list[int]:
    return [_size(tensor) for tensor in tensors if not tensor.is_contiguous(memory_format=layout)]


def _suits_blas(matrix: Tensor) -> bool:
    """`cuda/Blas.cpp`: by rows or by columns, with no overlap."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    return bool(by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1)))


def _product(op: Op, _: list[Tensor]) -> Scratch:
    copies = [_size(matrix) for _, matrix in op.inputs[-2:] if not _suits_blas(matrix)]
    has_epilogue = op.info.name == "addmm" and op.args[0].dim() == 1  # cuBLASLt adds the bias
    return Scratch(after=[*copies, *[MIB] * has_epilogue])


def _convolution(op: Op, outputs: list[Tensor]) -> Scratch:
    """`Convolution.cpp` brings every operand into the layout that the backend wants."""
    operands = op.args[:2] if op.info.name == "convolution" else op.args[:3]
    data, weight = operands[-2:]
    layout = layouts.of_convolution(data, weight)
    return Scratch(_copies(*operands, layout=layout), wanted=_transposes(op, outputs, layout))


def _transposes(op: Op, outputs: list[Tensor], layout: torch.memory_format) -> int:
    """An estimate. Tensor cores want channels last, so cuDNN's workspace holds a transposed copy of each operand.

    A 1×1 filter is a plain product, and few channels to a group go to direct kernels. If there is no room for the
    workspace, `cudnn/Conv_v8.cpp` goes on to the next algorithm.
    """
    data, weight, result = (*op.args[:2], outputs[0]) if op.info.name == "convolution" else (*op.args[1:3], op.args[0])
    least = {torch.float16: (7, 0), torch.bfloat16: (8, 0), torch.float32: (8, 0)}.get(data.dtype)
    on_tensor_cores = least and machine.capability >= least and torch.backends.cudnn.enabled
    if not on_tensor_cores or layout != torch.contiguous_format or weight.shape[2:].numel() == 1 or weight.shape[1] < 8:
        return 0
    return _size(data) + _size(weight) + _size(result)


def _batch_norm(op: Op, _: list[Tensor]) -> Scratch:
    """`Normalization.cpp`, `cudnn/BatchNorm.cpp`."""
    operands = op.args[:1] if op.info.name == "native_batch_norm" else op.args[:2]
    return Scratch(_copies(*operands, layout=layouts.suggested(operands[-1])))


def _embedding_backward(op: Op, _: list[Tensor]) -> Scratch:
    """`cuda/Embedding.cu` sorts many indices, and `EmbeddingBackwardKernel.cu` sums them ten at a time."""
    gradient, count, rows = op.args[0], op.args[1].numel(), op.args[2]
    if count <= 3072:
        return Scratch(_copies(gradient))
    partial_sums = (count // 10 + min(count, rows)) * gradient.shape[-1] * max(gradient.element_size(), 4)
    return Scratch([*_copies(gradient), 8 * count, 8 * count], [8 * count, 8 * count, partial_sums])


def _sort(op: Op, _: list[Tensor]) -> Scratch:
    """`cuda/Sort.cpp`: a long row goes to a radix sort, which double-buffers keys and indices."""
    data = op.args[0]
    is_long = data.dim() and data.shape[op.argument("dim", -1)] > 4096
    return Scratch(after=[_size(data), 8 * data.numel()] if is_long else ())


def _contiguous(count: int) -> Callable[[Op, list[Tensor]], Scratch]:
    return lambda op, _: Scratch(_copies(*op.args[:count]))


_RULES: dict[str, Callable[[Op, list[Tensor]], Scratch]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product),
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    **dict.fromkeys(("native_batch_norm", "native_batch_norm_backward"), _batch_norm),
    **dict.fromkeys(("native_layer_norm", "nll_loss_forward", "nll_loss2d_forward"), _contiguous(1)),
    "native_layer_norm_backward": _contiguous(2),
    # `cuda/SoftMax.cu`. Backward multiplies the gradient by the output first.
    **dict.fromkeys(("_softmax", "_log_softmax"), lambda op, _: Scratch(after=_copies(op.args[0]))),
    "_softmax_backward_data": lambda op, _: Scratch(after=[_size(op.args[0]), *_copies(op.args[0])]),
    "_log_softmax_backward_data": lambda op, _: Scratch(after=_copies(op.args[0])),
    "embedding_dense_backward": _embedding_backward,
    "sort": _sort,
}


def of(op: Op, outputs: list[Tensor]) -> Scratch | None:
    rule = _RULES.get(op.info.name)
    return rule(op, outputs) if rule and all(tensor.layout == torch.strided for _, tensor in op.inputs) else None


def is_skipped(op: Op) -> bool:
    """A cast that the simulator's autocast makes, and CUDA does not: these kernels widen float16 as they read it."""
    is_cast = op.info.name == "_to_copy" and op.args[0].dtype == torch.float16
    return is_cast and op.origin is not None and op.origin.name in ("softmax", "log_softmax", "sum")
