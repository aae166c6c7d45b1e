"""Which mixtures of devices an operator accepts. Paths are under `aten/src/ATen`."""

from typing import NamedTuple

import torch

from torchdoctor.worker.devices import kernels
from torchdoctor.worker.devices.machine import ADRIFT, HOST
from torchdoctor.worker.tracing.events import Op


class Placed(NamedTuple):
    name: str
    tensor: torch.Tensor
    device: str


# These copy, move or ignore their other operands.
CROSSES_DEVICES = {
    *("copy_", "copy", "_to_copy", "_foreach_copy_", "fill_", "fill", "set_", "resize_as_", "bernoulli_"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter", "_pack_padded_sequence"),
    *("is_same_size", "is_set_to", "_has_same_storage_numel", "_new_zeros_with_same_feature_meta", "record_stream"),
    *("linspace", "logspace"),
}
_READS_BY_INDEX = {"index", "_unsafe_index"}
_WRITES_BY_INDEX = {"index_put_", "index_put", "_index_put_impl_", "_unsafe_index_put"}
FOLLOWS_FIRST = CROSSES_DEVICES | _READS_BY_INDEX | _WRITES_BY_INDEX
_CHECKS_BY_HAND = {"cat", "stack", "block_diag", "convolution", "_convolution", "put", "put_", "take"}
# Composites over an operator with the generated check.
_CHECKS_INSIDE = {"embedding", "complex", "polar", "masked_scatter"}
# TensorIterator lets a CPU scalar through only where the operator opts in, and then its kernel must expect one.
_SCALAR_ONLY_AS = {
    **dict.fromkeys(("addcmul", "addcmul_"), ("tensor2",)),
    **dict.fromkeys(("lerp", "lerp_"), ("weight",)),
    **dict.fromkeys(("masked_fill", "masked_fill_", "index_fill", "index_fill_"), ()),
    **dict.fromkeys(("addcdiv", "addcdiv_", "mse_loss", "smooth_l1_loss", "binary_cross_entropy"), ()),
}


def misplaced(op: Op, operands: list[Placed], device: str) -> list[Placed]:
    """The operands that the hardware would reject, when the result goes to `device`."""
    name, first = op.info.name, operands[0]
    if name in CROSSES_DEVICES or op.info.namespace not in ("aten", "torchvision"):
        return []
    if name in _READS_BY_INDEX:  # `native/TensorAdvancedIndexing.cpp`: indices on the CPU or the tensor's device
        wrong = [index for index in operands[1:] if index.device not in (HOST, ADRIFT, first.device)]
        return [] if first.device == ADRIFT or not wrong else [first] if first.device == HOST else wrong
    if name in _WRITES_BY_INDEX:  # indices are moved, and so is a single value
        values = operands[-1]
        if first.device == ADRIFT or values.device in (ADRIFT, first.device) or _is_single_value(op, operands):
            return []
        return [first if first.device == HOST else values]
    return [o for o in operands if o.device not in (device, ADRIFT) and not _passes_as_scalar(op, o, device)]


def _is_single_value(op: Op, operands: list[Placed]) -> bool:
    target, *indices, values = operands
    if not values.tensor.dim():
        return True
    # `canDispatchToMaskedFill`, in `native/TensorAdvancedIndexingUtils.h`
    masks = [index for index in indices if index.tensor.dtype is torch.bool and index.device == target.device]
    fills = len(masks) == len(indices) == 1 and not op.argument("accumulate")
    return fills and values.device == HOST and values.tensor.numel() == 1


def _passes_as_scalar(op: Op, operand: Placed, device: str) -> bool:
    name = op.info.name
    if operand.tensor.dim() or operand.name in op.info.written or name in _CHECKS_BY_HAND:
        return False
    if name == "where" or operand.name == "value":  # `native/TensorCompare.cpp` moves scalars; fills read theirs
        return True
    if operand.device != HOST:
        return False
    if op.info.is_foreach or not device.startswith("cuda"):  # the check below is not generated for mps
        return operand.name != "mask"
    if name in _SCALAR_ONLY_AS:
        return operand.name in _SCALAR_ONLY_AS[name]
    # The generated check makes no exception for scalars (`core/op_registration/adaption.h`).
    return name not in _CHECKS_INSIDE and not kernels.kernels_of(op.info.overload).checks_devices
