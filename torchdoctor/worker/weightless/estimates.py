"""How large an operator's result will be, cheaply: a meta kernel is exact, but costs a second of imports."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torchdoctor.worker.tracing.events import Op


def _broadcast(op: Op) -> int:
    if op.inputs and all(tensor.shape == op.inputs[0][1].shape for _, tensor in op.inputs[1:]):
        return int(op.inputs[0][1].numel())
    sizes: dict[int, int] = {}
    for _, tensor in op.inputs:
        for axis, size in enumerate(reversed(tensor.shape)):
            sizes[axis] = max(size, sizes.get(axis, 1))
    return math.prod(sizes.values())


def _product(op: Op) -> int:
    left, right = (tensor for _, tensor in op.inputs[-2:])
    return int(math.prod(left.shape[:-1]) * right.shape[-1])


def _convolution(op: Op) -> int:
    data, weight, strides, transposed = op.args[0], op.args[1], op.args[3], op.args[6]
    places, stride = data.numel() // max(data.shape[1], 1), math.prod(strides)
    return int(places * stride * weight.shape[1] * op.args[8] if transposed else places * weight.shape[0] // stride)


def _range(op: Op) -> int:
    start, end, step = op.argument("start", 0), op.argument("end"), op.argument("step", 1)
    return abs(int((end - start) / step)) if step and math.isfinite(end - start) else 0


def _pairs(op: Op) -> int:
    return int(math.prod(op.args[0].shape[:-1]) * op.args[1].shape[-2])


_ELEMENTS: dict[str, Callable[[Op], Any]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product),
    **dict.fromkeys(("cat", "stack"), lambda op: sum(tensor.numel() for _, tensor in op.inputs)),
    **dict.fromkeys(("_cdist_forward", "_euclidean_dist"), _pairs),
    "convolution": _convolution,
    "arange": _range,
    "embedding": lambda op: op.args[1].numel() * op.args[0].shape[-1],
    "repeat": lambda op: op.args[0].numel() * math.prod(op.args[1]),
    "eye": lambda op: op.args[0] * op.argument("m", op.args[0]),
    "randperm": lambda op: op.args[0],
    "im2col": lambda op: op.args[0].numel() * math.prod(op.args[1]),
    "native_batch_norm": lambda op: op.args[0].numel(),
}


def result_bytes(op: Op) -> int:
    """Right to within a small factor. An operator that is not listed counts as no larger than its inputs."""
    info = op.info
    if info.written:
        return 0
    try:
        if rule := _ELEMENTS.get(info.name):
            elements = rule(op)
        elif "size" in info.arguments and isinstance(size := op.argument("size"), list | tuple):
            elements = math.prod(size)
        elif "output_size" in info.arguments and isinstance(size := op.argument("output_size"), list | tuple):
            elements = math.prod(op.args[0].shape[:2]) * math.prod(size)
        elif info.is_pointwise:
            elements = _broadcast(op)
        else:
            elements = (sum if info.is_foreach else max)([0, *(tensor.numel() for _, tensor in op.inputs)])
    except (IndexError, RuntimeError):  # malformed arguments: let the kernel say so
        return 0
    dtype = op.kwargs.get("dtype") or (op.inputs[0][1].dtype if op.inputs else torch.float32)
    return int(elements * dtype.itemsize)
