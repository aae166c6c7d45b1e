"""The strides that real kernels give their results, where meta kernels give others. Later copies depend on them."""

from typing import Any

import torch
from torch import Tensor

from torchdoctor.worker import compat
from torchdoctor.worker.tracing.events import Op

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_ALWAYS_CONTIGUOUS = {"native_layer_norm", "native_layer_norm_backward", "_softmax", "_log_softmax"}
_ALWAYS_CONTIGUOUS |= {"_softmax_backward_data", "_log_softmax_backward_data"}


def suggested(tensor: Tensor) -> torch.memory_format:
    """`Tensor::suggest_memory_format`, which Python lacks: do strides rise from the channels through the pixels?"""
    if tensor.dim() not in _CHANNELS_LAST or not tensor.stride(1):
        return torch.contiguous_format
    least = tensor.stride(1)
    for axis in 1, *range(tensor.dim() - 1, 1, -1), 0:
        if tensor.stride(axis) < least or not tensor.shape[axis] or (axis == 0 and least == tensor.stride(1)):
            return torch.contiguous_format
        least = tensor.stride(axis) * tensor.shape[axis]
    return _CHANNELS_LAST[tensor.dim()]


def of_convolution(data: Tensor, weight: Tensor) -> torch.memory_format:
    return suggested(weight) if suggested(data) == torch.contiguous_format else suggested(data)


def corrected(op: Op, shapes: Any) -> Any:
    name = op.info.name
    if name in _ALWAYS_CONTIGUOUS:
        layout = torch.contiguous_format
    elif name in ("convolution", "convolution_backward"):
        layout = of_convolution(*(op.args[:2] if name == "convolution" else op.args[1:3]))
    elif name in ("native_batch_norm", "native_batch_norm_backward"):
        layout = suggested(op.args[name != "native_batch_norm"])
    else:
        return shapes

    def laid_out(meta: Any) -> Any:
        if not isinstance(meta, Tensor) or meta.dim() < 2:
            return meta
        return torch.empty(meta.shape, dtype=meta.dtype, device="meta", memory_format=layout)

    return compat.tree_map(laid_out, shapes)
