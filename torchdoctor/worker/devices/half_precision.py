"""float16 and bfloat16 on a pretend device: what it lacks, and how the CPU computes what it has."""

import re
import time
from collections.abc import Callable
from typing import Any

import torch

from torchdoctor.worker.devices import moves, violations
from torchdoctor.worker.devices.machine import HOST, device_of, machine
from torchdoctor.worker.tracing.containers import map_tensors
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.overhead import overhead
from torchdoctor.worker.tracing.tracer import failed_calls

HALVES = (torch.float16, torch.bfloat16)
TRANSFORMS = [value for name, value in vars(torch.fft).items() if re.fullmatch(r"i?[rh]?fft[2n]?", name)]
# From `dtypesIfCUDA` in PyTorch's `op_db`, against which the tests hold it.
_LACKING_ON_CUDA = re.compile(
    r"_?linalg_(?!vector_norm|cross|matrix_exp|_?powsum|check)\w+|cholesky\w*|lu_unpack|geqrf|ormqr|triangular_solve"
    r"|_cdist_forward|_pdist_forward|_ctc_loss|igammac?_?|angle|histc|polar"
    r"|special_(zeta|ndtri|log_ndtr|erfcx|airy_ai|\w*bessel\w+|\w+_polynomial_\w+)"
)
_IS_2_14 = torch.__version__ >= "2.14"
_GAINED_IN_2_14 = {("angle", torch.float16), ("angle", torch.bfloat16), ("polar", torch.float16)}
# A GPU accumulates these in float32 and rounds once. Most CPUs have no such kernels, and take ten times as long.
_ACCUMULATING = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "convolution", "convolution_backward"}
_NO_CPU_KERNEL = re.compile(r"not implemented for '(Half|BFloat16|Long|Int|Short|Char|Byte)'|Low precision dtypes")
_ONLY_CUDA_SINCE_2_14 = re.compile(r"FFT doesn't support tensors of type: BFloat16|sampled_addmm: Expected self")
# Checks of dtypes that torch makes before it chooses a kernel, and so on every device.
_REFUSED_EVERYWHERE = re.compile(
    r"(Half|BFloat16) without overflow|unsupported ScalarType BFloat16"
    r"|Index put requires the source and destination dtypes|Expected self.dtype to be equal to src.dtype"
    r"|(same (scalar type|dtype)|expected dtype|Expected both inputs to be|Found dtype).*(Half|BFloat16)"
    r"|quantile\(\) input tensor must be|only supported for (half, )?float and double",
    re.DOTALL,
)


def is_refusal(error: BaseException) -> bool:
    """Whether the device, too, would raise this for want of float32."""
    return bool(failed_calls(error) and _REFUSED_EVERYWHERE.search(str(error)))


def is_lacking_on_cuda(name: str) -> bool:
    return bool(_LACKING_ON_CUDA.fullmatch(name))


def refuse_halves(op: Op) -> None:
    floats = {tensor.dtype for _, tensor in op.inputs if tensor.is_floating_point() and tensor.numel()}
    if (
        len(floats) == 1
        and (dtype := floats.pop()) in HALVES
        and not (_IS_2_14 and (op.info.name, dtype) in _GAINED_IN_2_14)
    ):
        _refuse(f"CUDA has no {_name(dtype)} kernel for `{op.info.name.strip('_')}`")


def _refuse(detail: str) -> None:
    violations.refuse("unsupported", detail, "convert with `.float()`, and call it under `autocast(enabled=False)`")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute(op: Op, kernel: Callable[[Op], Any]) -> Any:
    """Run an operator for an accelerator, in float32 where the CPU's own kernel is missing or slow."""
    if op.info.name in _ACCUMULATING and "out_dtype" in op.info.arguments:
        return _with_wider_result(op)
    if op.info.name in _ACCUMULATING and (dtype := op.args[0].dtype) in HALVES and not op.info.written:
        is_uniform = all(tensor.dtype is dtype for _, tensor in op.inputs)  # or the kernel's complaint would be lost
        return kernel(_Widened(op, dtype) if is_uniform else op)
    try:
        return kernel(op)
    except RuntimeError as error:
        narrow = [t.dtype for _, t in op.inputs if t.dtype in HALVES or op.info.name == "histc"]
        is_gained = _IS_2_14 and machine.kind == "cuda" and _ONLY_CUDA_SINCE_2_14.search(str(error))
        if not narrow or not (is_gained or _NO_CPU_KERNEL.search(str(error))):
            raise
    return kernel(_Widened(op, narrow[0]))


def _with_wider_result(op: Op) -> torch.Tensor:
    """Only CUDA's products take `out_dtype`."""
    operands = (tensor.float() for name, tensor in op.inputs if name != "out")
    factors = {name: value for name, value in op.kwargs.items() if name in ("alpha", "beta")}
    result = getattr(torch, op.info.name)(*operands, **factors).to(op.argument("out_dtype"))
    return op.kwargs["out"].resize_as_(result).copy_(result) if "out" in op.kwargs else result


class _Widened(Op):
    __slots__ = ("_narrow",)

    def __init__(self, op: Op, narrow: torch.dtype) -> None:
        super().__init__(op.operator, op.info, op.args, op.kwargs, op.origin)
        self._narrow = narrow

    def run(self) -> Any:
        wide = {id(tensor): tensor.float() for _, tensor in self.inputs if tensor.dtype is self._narrow}
        args, kwargs = map_tensors((self.args, self.kwargs), lambda tensor: wide.get(id(tensor), tensor))
        start = time.perf_counter()
        result = self.operator(*args, **kwargs)
        overhead.hand_back(start)
        written = {
            id(wide[id(t)]): t.resize_as_(wide[id(t)]).copy_(wide[id(t)]) for t in self.written() if id(t) in wide
        }

        def narrowed(value: Any) -> Any:
            if id(value) in written:
                return written[id(value)]
            return value.to(self._narrow) if getattr(value, "dtype", None) is torch.float32 else value

        return map_tensors(result, narrowed)


def transform(real: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.fft` refuses float16 for a CPU tensor before any operator runs. Complex results stay complex64."""
    signal = args[0] if args else kwargs.pop("input")
    if signal.dtype not in HALVES or device_of(signal) == HOST:
        return moves.run(real, (signal, *args[1:]), kwargs)
    if signal.dtype is torch.bfloat16 and machine.kind == "cuda" and not _IS_2_14:
        _refuse("the FFT takes no bfloat16")
    machine.thread.half_transform = signal.dtype is torch.float16
    try:
        result = moves.run(real, (signal.float(), *args[1:]), kwargs)
    finally:
        machine.thread.half_transform = False
    return result if result.is_complex() else result.to(signal.dtype)


def check_transform_sizes(op: Op) -> None:
    """cuFFT's own condition, as its error states it."""
    sizes = [op.args[0].shape[axis] for axis in op.args[1]]
    if op.info.name == "_fft_c2r":
        sizes[-1] = op.args[3]
    if machine.thread.half_transform and (odd := [size for size in sizes if size & (size - 1)]):
        _refuse(f"cuFFT takes float16 only for sizes that are powers of two, and this is {odd[0]}")
