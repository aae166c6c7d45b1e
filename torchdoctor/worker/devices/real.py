"""On a real device, the CPU included, make every accelerator that the code names mean that device."""

from typing import Any

import torch

from torchdoctor.worker import compat
from torchdoctor.worker.devices.calls import legacy_type
from torchdoctor.worker.devices.machine import ACCELERATORS, HOST, machine
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.tracer import tracer

_Base = compat.TensorBase


def install() -> None:
    tracer.place = _place
    tracer.answers[compat.parse_to] = lambda real, *args, **kwargs: real(*_first_retargeted(args), **_keyword(kwargs))
    tracer.answers[torch.device] = lambda real, *a, **k: (
        real(machine.kind) if a and type(a[0]) is int else real(*a, **k)
    )


def _place(call: Call) -> Any:
    function, args = call.function, call.args
    if function is _Base.cuda:
        return args[0].to(machine.kind)
    if function is _Base.pin_memory and machine.kind == HOST:
        return args[0].clone()
    if function is _Base.to:
        args = (args[0], *_first_retargeted(args[1:]))
    elif function is _Base.type and len(args) > 1 and not isinstance(args[1], torch.dtype | None):
        device, dtype = legacy_type(args[1])
        return args[0].to(_retargeted(device), dtype)
    return function(*args, **_keyword(call.kwargs))


def _retargeted(device: Any) -> Any:
    named = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith(ACCELERATORS))
    return machine.kind if named else device


def _first_retargeted(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (_retargeted(args[0]), *args[1:]) if args else args


def _keyword(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**kwargs, "device": _retargeted(kwargs["device"])} if "device" in kwargs else kwargs
