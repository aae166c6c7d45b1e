"""Which mixtures of devices an operator accepts, and what a device refuses. Paths are under `aten/src/ATen`."""

import os
from typing import NamedTuple

import torch

from torchdoctor.worker.devices import kernels, violations
from torchdoctor.worker.devices.machine import ADRIFT, HOST, is_accelerator
from torchdoctor.worker.tracing.events import Op


class Placed(NamedTuple):
    name: str
    tensor: torch.Tensor
    device: str


CROSSES_DEVICES = {
    *("copy_", "copy", "_to_copy", "_foreach_copy_", "fill_", "fill", "set_", "resize_as_", "bernoulli_"),
    *("is_same_size", "is_set_to", "_has_same_storage_numel", "_new_zeros_with_same_feature_meta", "record_stream"),
    "_pack_padded_sequence",
}
READS_BY_INDEX = {"index", "_unsafe_index"}
_WRITES_BY_INDEX = {"index_put_", "index_put", "_index_put_impl_", "_unsafe_index_put"}
_STRICT_INSIDE = {"stack", "embedding", "convolution", "_convolution"}  # composites over an operator that checks
_NEVER_SCALAR = {
    "masked_fill": {"mask"},
    "masked_fill_": {"mask"},
    "addcmul": {"self", "tensor1"},
    "addcmul_": {"tensor1"},
}
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}


def misplaced(op: Op, operands: list[Placed], device: str) -> list[Placed]:
    """The operands that the hardware would reject, when the result goes to `device`."""
    name, first = op.info.name, operands[0]
    if name in CROSSES_DEVICES:
        return []
    if name in READS_BY_INDEX:  # `native/TensorAdvancedIndexing.cpp`: indices on the CPU or the tensor's device
        wrong = [index for index in operands[1:] if index.device not in (HOST, ADRIFT, first.device)]
        return [] if first.device == ADRIFT or not wrong else [first] if first.device == HOST else wrong
    if name in _WRITES_BY_INDEX:  # indices are moved, and so is a single value
        values = operands[-1]
        if first.device == ADRIFT or values.device in (ADRIFT, first.device) or not values.tensor.dim():
            return []
        return [first if first.device == HOST else values]
    # The generated check takes no exception for scalars (`core/op_registration/adaption.h`). TensorIterator does.
    strict = not op.info.is_foreach and (name in _STRICT_INSIDE or kernels.kernels_of(op.info.overload).checks_devices)
    no_scalars = op.info.written | _NEVER_SCALAR.get(name, set())
    return [
        operand
        for operand in operands
        if operand.device not in (device, ADRIFT)
        and (strict or operand.device != HOST or operand.tensor.dim() or operand.name in no_scalars)
    ]


def check_support(op: Op, operands: list[Placed], device: str) -> None:
    name = op.info.name
    if name == "_pack_padded_sequence" and is_accelerator(operands[1].device):
        violations.refuse("needs-cpu", "the lengths must be on the CPU", "pass `lengths.cpu()`", operands[1].tensor)
    if device.startswith("cuda"):
        if name in _MATRIX_PRODUCTS and not (op.args[0].is_floating_point() or op.args[0].is_complex()):
            violations.refuse("unsupported", "CUDA cannot multiply integer matrices", "convert with `.float()` first")
    elif device.startswith("mps"):
        if kernels.is_missing_on_mps(op.info.overload) and os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") != "1":
            remedy = "set PYTORCH_ENABLE_MPS_FALLBACK=1, or move this one operation to the CPU"
            violations.refuse("missing-kernel", f"`aten::{name}` has no MPS kernel", remedy)
        elif name == "_adaptive_avg_pool2d":
            _check_adaptive_sizes(tuple(op.args[0].shape[-2:]), tuple(op.args[1]))


def _check_adaptive_sizes(given: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """`native/mps/operations/AdaptivePooling.mm`: both sides shrink, or both grow, by whole factors."""
    pairs = list(zip(given, wanted, strict=True))
    if 0 in (*given, *wanted) or all(a % b == 0 for a, b in pairs) or all(b % a == 0 for a, b in pairs):
        return
    sizes = " to ".join("×".join(map(str, size)) for size in (given, wanted))
    remedy = "choose an output size that divides the input's, or resize the input"
    violations.refuse("missing-kernel", f"adaptive pooling from {sizes} needs sizes that divide, on mps", remedy)
