"""The kernels that a step launches on a GPU, each with its arithmetic and its traffic."""

from collections.abc import Iterable
from typing import Any

import torch

from torchdoctor.records.allocations import Kernel, KernelKind, Pass, Precision
from torchdoctor.worker.devices import recurrent
from torchdoctor.worker.devices.machine import HOST
from torchdoctor.worker.tracing.events import Call, Op
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import Observer
from torchdoctor.worker.weightless import layouts
from torchdoctor.worker.weightless.cuda import scratch

_ONLY_ALLOCATE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "lift_fresh", "set_"}
_REDUCING = ("norm", "softmax", "pool", "sum", "mean", "var", "nll_loss", "embedding_dense")
_GATHERING = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}  # they read only what they return
_OVERWRITING = {"copy_", "fill_", "zero_"}


class Kernels(Observer):
    """One for the process. It sees nothing until it is made an observer."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.is_on = False
        self.has_unknown_kernels = False
        self._launched: list[Kernel] = []
        self._known: dict[Kernel, Kernel] = {}  # equal ones are sent once

    def note(self, kind: KernelKind, moved: int, operations: int = 0, precision: Precision = "float32") -> None:
        """An imitated kernel calls this itself."""
        if self.is_on:
            kernel = Kernel(kind, moved, operations, precision)
            self._launched.append(self._known.setdefault(kernel, kernel))

    def end_pass(self, times: float = 1) -> None:
        """How often a step repeats what has been launched since the last call."""
        self.passes += [Pass(tuple(self._launched), times)] * bool(times and self._launched)
        self._launched = []

    def calling(self, call: Call) -> None:
        self.has_unknown_kernels |= call.function in recurrent.FUNCTIONS

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        name = op.info.name
        if name in _ONLY_ALLOCATE or not outputs or facts(outputs[0]).device == HOST or op.info.namespace == "c10d":
            return None
        if name.startswith("convolution"):
            return self._convolution(op, outputs)
        ignores_first = op.info.ignores_values or name in _OVERWRITING
        read = size_of(tensor for _, tensor in op.inputs[ignores_first:])
        moved = size_of(outputs) + (size_of(outputs) if name in _GATHERING else read)
        self.has_unknown_kernels |= outputs[0].dtype == torch.float64 and name in scratch.PRODUCTS
        if name in scratch.PRODUCTS:
            operations = 2 * outputs[0].numel() * op.inputs[-2][1].shape[-1]
            self.note("product", moved, operations, precision_of(outputs[0], torch.backends.cuda.matmul))
        elif not scratch.is_skipped(op):
            self.note(_kind_of(op), moved)
        return None

    def _convolution(self, op: Op, outputs: list[torch.Tensor]) -> None:
        is_forward = op.info.name == "convolution"
        data, weight, result = (*op.args[:2], outputs[0]) if is_forward else (*op.args[1:3], op.args[0])
        operations = 2 * (data if op.argument("transposed") else result).numel() * weight.shape[1:].numel()
        kind: KernelKind = (
            "transposing" if layouts.of_convolution(data, weight) == torch.contiguous_format else "convolution"
        )
        precision = precision_of(weight, torch.backends.cudnn.conv)
        for _ in range(1 if is_forward else sum(op.argument("output_mask")[:2])):
            self.note(
                "grouped" if op.argument("groups") > 1 else kind, size_of((data, weight, result)), operations, precision
            )


kernels = Kernels()


def _kind_of(op: Op) -> KernelKind:
    name = op.info.name
    if any(word in name for word in _REDUCING) and (name != "native_batch_norm" or op.argument("training")):
        return "reduce"
    is_vectorised = name not in ("cat", "roll") and all(tensor.is_contiguous() for _, tensor in op.inputs[:3])
    return "stream" if is_vectorised else "strided"


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    """What is expanded is read once."""
    return sum(min(tensor.numel() * tensor.element_size(), facts(tensor).size) for tensor in tensors)


def precision_of(tensor: torch.Tensor, backend: Any = None) -> Precision:
    if tensor.element_size() <= 2:
        return "half"
    return "tf32" if backend and backend.fp32_precision == "tf32" else "float32"
