"""Real devices, the CPU included."""

import os
import tempfile
from typing import Any

import torch

from torchdoctor.records.units import format_size
from torchdoctor.worker import channel, compat
from torchdoctor.worker.devices import legacy, real_errors
from torchdoctor.worker.devices.machine import ACCELERATORS, HOST, machine
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.tracer import tracer

_Base = compat.TensorBase


def watch_accelerator() -> None:
    tracer.add(real_errors.RealErrors())
    # The engine's own thread for the device would know nothing of the calls and modules that are running.
    torch.autograd.set_multithreading_enabled(False)
    for variable in "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR":  # compilers may write nowhere else
        os.environ[variable] = os.path.join(tempfile.gettempdir(), variable.lower())


def retarget() -> None:
    """Make every accelerator that the code names mean this device."""
    tracer.place = _place
    tracer.answers[compat.parse_to] = lambda real, *args, **kwargs: real(*_first_retargeted(args), **_keyword(kwargs))
    tracer.answers[torch.device] = lambda real, *a, **k: (
        real(machine.kind) if a and type(a[0]) is int else real(*a, **k)
    )


def _place(call: Call) -> Any:
    function, args, kwargs = call.function, call.args, call.kwargs
    if function is _Base.cuda:
        return args[0].to(machine.kind)
    if machine.kind == HOST:
        if function is _Base.pin_memory:
            return args[0].clone()
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
    if function is _Base.to:
        args = (args[0], *_first_retargeted(args[1:]))
    elif function is _Base.type and len(args) > 1 and not isinstance(args[1], torch.dtype | None):
        device, dtype = legacy.parse_type(args[1])
        return args[0].to(_retargeted(device), dtype)
    elif (default := machine.default_device()) and function in compat.device_constructors():
        kwargs = kwargs if kwargs.get("device") is not None else {**kwargs, "device": default}
    return function(*args, **_keyword(kwargs))


def _retargeted(device: Any) -> Any:
    named = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith(ACCELERATORS))
    return machine.kind if named else device


def _first_retargeted(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (_retargeted(args[0]), *args[1:]) if args else args


def _keyword(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**kwargs, "device": _retargeted(kwargs["device"])} if "device" in kwargs else kwargs


def memory_used() -> str:
    if machine.kind == "mps":
        held, allowed = torch.mps.driver_allocated_memory(), torch.mps.recommended_max_memory()
        return f"measured on mps with the probes' batch: Metal holds {format_size(held)} of {format_size(allowed)}"
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    text = f"measured on {torch.cuda.get_device_name()} with the probes' batch: "
    text += f"{format_size(allocated)} allocated and {format_size(reserved)} reserved at the peak"
    with channel.tolerating():  # NVML is missing on Jetson and ROCm, and refuses under MIG
        text += f"; NVML counts {format_size(torch.cuda.device_memory_used())} in use by all processes"
    return text
