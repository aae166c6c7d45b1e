"""What an accelerator refuses though every tensor is on it: operators, dtypes and sizes that only the CPU has."""

import functools
import os
import sys
import traceback
from collections.abc import Callable

import torch

from torchdoctor.source import environment
from torchdoctor.worker import compat
from torchdoctor.worker.devices import half_precision, kernels, violations
from torchdoctor.worker.devices.machine import is_accelerator, machine
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.storages import facts

Check = Callable[[Op], None]
FALLBACK = "PYTORCH_ENABLE_MPS_FALLBACK"
_FALLBACK_AT_START = os.environ.get(FALLBACK, "0") != "0"

# From `dtypesIfCUDA` in PyTorch's `op_db`, against which the tests hold these.
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot", "_trilinear"}
_NO_INTEGERS_ON_CUDA = {
    *("convolution", "avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"),
    *("upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
}


@functools.cache
def checks_for(operator: str, kind: str) -> tuple[Check, ...]:
    """Nearly every operator has none. `operator` is an ATen overload."""
    name, checks = operator.partition(".")[0], []
    if kernels.is_missing(operator, kind):
        checks.append(_missing_on_cuda if kind == "cuda" else _missing_on_mps)
    if name == "_pack_padded_sequence":
        checks.append(check_lengths)
    if kind == "cuda":
        if name in _MATRIX_PRODUCTS or name in _NO_INTEGERS_ON_CUDA:
            checks.append(_integers)
        if half_precision.is_lacking_on_cuda(name):
            checks.append(half_precision.refuse_halves)
        if name.startswith("_fft_"):
            checks.append(half_precision.check_transform_sizes)
    elif name == "convolution":
        checks.append(_integers)
    elif name in ("_adaptive_avg_pool2d", "adaptive_max_pool2d"):
        checks.append(_adaptive_sizes)
    elif name == "_linalg_svd" and "MPS" not in kernels.kernels_of(operator).backends:
        checks.append(_singular_values)
    return tuple(checks)


def check_process() -> None:
    """`torch/cuda/__init__.py`: a fork inherits a CUDA context that it cannot use."""
    if machine.initialised_in not in (None, os.getpid()) and machine.kind == "cuda":
        remedy = "keep the data set on the CPU and move each batch in the loop, or start workers with `spawn`"
        violations.refuse("unsupported", "a forked process, such as a DataLoader worker, cannot use CUDA", remedy)


def check_lengths(op: Op) -> None:
    if is_accelerator(facts(op.args[1]).device):
        violations.refuse("needs-cpu", "the lengths must be on the CPU", "pass `lengths.cpu()`", op.args[1])


def _integers(op: Op) -> None:
    tensors = [tensor for _, tensor in op.inputs]
    if all(tensor.numel() and not tensor.is_floating_point() and not tensor.is_complex() for tensor in tensors):
        what = "multiply integer matrices" if op.info.name in _MATRIX_PRODUCTS else "convolve, pool or resize integers"
        device = "CUDA" if machine.kind == "cuda" else "mps"
        violations.refuse("unsupported", f"{device} cannot {what}", "convert with `.float()` first")


def _missing_on_cuda(op: Op) -> None:
    violations.refuse("unsupported", f"`aten::{op.info.name}` has no CUDA kernel", "call it on `.cpu()` tensors")


def _missing_on_mps(op: Op) -> None:
    if op.info.name == "linalg_lu_solve" and compat.in_backward():
        return  # the formulas of `solve` and `det` take another way on mps: PyTorch's own tests expect them to work
    if _FALLBACK_AT_START:
        return
    # torch reads the variable once, as it loads. Here it was loaded before the user's code began.
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
    settings = {environment.is_set_before_torch(file, FALLBACK) for file in files if sites.is_users(file)}
    if True in settings or (False not in settings and os.environ.get(FALLBACK, "0") != "0"):
        return
    remedy = f"set {FALLBACK}=1, or move this one operation to the CPU"
    if False in settings:
        remedy = f"set {FALLBACK} before the first `import torch`: after it, it has no effect"
    violations.refuse("missing-kernel", f"`aten::{op.info.name}` has no MPS kernel", remedy)


def _singular_values(op: Op) -> None:
    """`mps/MPSFallback.mm` sends `svd` to the CPU, but not `svdvals` and what is built on it."""
    if not op.argument("compute_uv", True) and getattr(machine.thread.call, "__name__", None) != "svd":
        _missing_on_mps(op)


def _adaptive_sizes(op: Op) -> None:
    """`native/mps/operations/AdaptivePooling.mm`: both sides shrink or both grow, and to average, by whole factors."""
    given, wanted = tuple(op.args[0].shape[-2:]), tuple(op.args[1])
    averages = "avg" in op.info.name
    if 0 in (*given, *wanted):
        return
    for larger, smaller in (given, wanted), (wanted, given):
        if all(a % b == 0 if averages else a >= b for a, b in zip(larger, smaller, strict=True)):
            return
    sizes = " to ".join("×".join(map(str, size)) for size in (given, wanted))
    need = "sizes that divide" if averages else "both sides to shrink, or both to grow"
    remedy = "choose an output size that divides the input's, or resize the input"
    violations.refuse("missing-kernel", f"adaptive pooling from {sizes} needs {need}, on mps", remedy)


def check_generator(generator: torch.Generator, device: str) -> None:
    its_own = machine.generators.get(compat.generator_key(generator), "cpu")
    if its_own.partition(":")[0] != device.partition(":")[0]:
        detail = f"the generator is on {its_own} and the tensor on {device}"
        violations.refuse("unsupported", detail, "make it with `torch.Generator(device)`")
