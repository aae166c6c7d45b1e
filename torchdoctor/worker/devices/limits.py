"""What only a real GPU can run: Triton kernels, CUDA extensions and graphs. These leave a gap, never a finding."""

import linecache
import os
import re
import traceback
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torchdoctor.records.reasons import Gap, Reason
from torchdoctor.worker import channel, compat, patches
from torchdoctor.worker.devices.machine import REASON, Unsimulated, machine
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.tracer import failed_calls

_NEEDS_DRIVER = re.compile(
    r"(?:site|dist)-packages/(triton|cupy|pycuda|numba/cuda|pynvml|flash_attn|bitsandbytes|torch/cuda(?!/amp)|torch/mps"
    r"|torch/utils/cpp_extension)\b"
)
_EXPORTER = re.compile(r"-packages/torch/(export|onnx)/")
_NO_DRIVER = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|not linked with support for|CUDA driver")
_ONLY_THE_CPU_LACKS = re.compile(r"not (implemented|supported) on (the )?CPU|arguments from the 'CPU' backend")
_DEMANDS_CUDA = re.compile(
    r"is_cuda|(must|should|expected \w*|needs?|has to)( to)? be (a |on (a |the )?)?(cuda|gpu)", re.I
)
_TESTS_FOR_CUDA = re.compile(r"is_cuda|device(\.type)?\s*[!=]=\s*.cuda|cuda\.is_available")


def stop(what: str) -> NoReturn:
    """The gap is sent at once, since the code may catch the exception and carry on in another way."""
    channel.send(Gap("needs-gpu", detail=what, minor=True))
    raise Unsimulated(Reason("needs-gpu", detail=what), f"{what} needs a real GPU")


def reason_for(error: BaseException) -> Reason | None:
    """Why an exception says nothing about the user's code, if that is so."""
    if reason := vars(error).get(REASON):
        return reason
    frames = list(traceback.walk_tb(error.__traceback__))
    if not frames:
        return None
    code, line = frames[-1][0].f_code, frames[-1][1]
    if isinstance(error, AttributeError) and code.co_filename == compat.__file__:
        return Reason("old-torch", str(error.name), str(torch.__version__))
    if any(_EXPORTER.search(frame.f_code.co_filename.replace(os.sep, "/")) for frame, _ in frames):
        return Reason("unwatchable", detail="the export of a model")
    text = str(error.args[0]) if error.args and isinstance(error.args[0], str) else ""
    if "NestedTensorImpl doesn't support" in text:
        return Reason("unwatchable", detail="a nested tensor with the strided layout, which has no shape,")
    if machine.kind == "cuda" and not machine.simulated:
        return None
    if package := _NEEDS_DRIVER.search(code.co_filename.replace(os.sep, "/")):
        return Reason("needs-gpu", detail=f"`{code.co_name}`, in {package[1].replace('/', '.')},")
    if _NO_DRIVER.search(text) or (machine.simulated and _ONLY_THE_CPU_LACKS.search(text)):
        return Reason("needs-gpu", detail=f"the call that raises `{text.partition('. ')[0].splitlines()[0]}`")
    if failed_calls(error) and not any(type(call.function).__module__ == "torch._ops" for call in failed_calls(error)):
        return None
    if isinstance(error, AttributeError | TypeError | NameError):
        return None
    statement = linecache.getline(code.co_filename, line).strip()
    checked_in_python = statement.startswith(("assert", "raise"))
    if checked_in_python and machine.kind == "cuda" and sites.is_users(code.co_filename):
        return None  # the simulator has answered truly: the tensor is not on cuda
    guard = statement if statement.startswith("assert") else linecache.getline(code.co_filename, line - 1)
    if _DEMANDS_CUDA.search(text) or (checked_in_python and _TESTS_FOR_CUDA.search(guard)):
        return Reason("needs-gpu", detail="code that takes only CUDA tensors, as Triton kernels and extensions do,")
    return None


def run_extension(op: Op, kernel: Callable[[Op], Any]) -> Any:
    """An operator that a library has registered runs if it has a kernel for the CPU too."""
    try:
        return kernel(op)
    except NotImplementedError as error:
        if "'CPU' backend" not in str(error):
            raise
    stop(f"the operator `{op.info.namespace}::{op.info.name}`")


def install() -> None:
    """For a process with no real CUDA."""
    patches.when_imported("triton.runtime.jit", _patch_triton)
    patches.when_imported("trl.kernels.chunked_logprob", _without_triton)
    patches.when_imported("trl.trainer.utils", _without_triton)
    patches.when_imported("torch.utils.cpp_extension", _patch_extensions)


def _without_triton(module: Any) -> None:
    """TRL's losses have a path of plain operators for other devices."""
    tests = ("_use_triton", "_supports_trl_loss_kernel")
    patches.replace(module, **{name: lambda *_: False for name in tests if hasattr(module, name)})


def _patch_triton(module: Any) -> None:
    def launcher(kernel: Any, grid: Any) -> Any:
        while not hasattr(kernel, "__name__") and hasattr(kernel, "fn"):  # autotuners wrap it
            kernel = kernel.fn
        return lambda *args, **kwargs: stop(f"the Triton kernel `{getattr(kernel, '__name__', '?')}`")

    patches.replace(module.KernelInterface, __getitem__=launcher)


class _Unbuilt(types.ModuleType):
    """An extension that would take minutes to compile, and could then not run."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: stop(f"the CUDA extension `{self.__name__}`")


def _patch_extensions(module: Any) -> None:
    inline = module.load_inline

    @patches.around(module, "load", "load_inline")
    def unless_cuda(build: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        files = kwargs.get("sources") or (args[0] if args else ())
        has_cuda = kwargs.get("cuda_sources") or (build is inline and len(args) > 1 and args[1])
        if not (has_cuda or kwargs.get("with_cuda") or (build is not inline and ".cu" in str(files))):
            return build(name, *args, **kwargs)
        if not kwargs.get("is_python_module", True):  # its operators would be missing from `torch.ops`
            stop(f"the CUDA extension `{name}`")
        return _Unbuilt(name)
