"""Run a C++ function on pretend devices, and move tensors between them. Call these with torch functions off."""

from typing import Any

import torch

from torchdoctor.worker import compat
from torchdoctor.worker.devices import violations
from torchdoctor.worker.devices.machine import ADRIFT, HOST, device_of, machine, place, prevailing
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.storages import facts

_DOUBLES = (torch.float64, torch.complex128)


def run(function: Any, args: Any, kwargs: Any, destination: str | None = None) -> Any:
    """Results go to `destination`. Without one, those still adrift settle where the inputs are."""
    thread = machine.thread
    outer = thread.call, thread.destination
    thread.call, thread.destination = function, destination
    try:
        result = function(*args, **kwargs)
    finally:
        thread.call, thread.destination = outer
    if isinstance(result, torch.Tensor | tuple | list):
        with compat.functions_off():
            for tensor in tensors_in((result,)):
                if destination is not None:
                    place(tensor, destination)
                elif outer[0] is None and facts(tensor).device == ADRIFT:
                    device = prevailing(facts(given).device for given in tensors_in((*args, *kwargs.values())))
                    place(tensor, HOST if device == ADRIFT else device)
                if machine.kind == "mps" and tensor.dtype in _DOUBLES:
                    _check_double(tensor, tensors_in(args))
    return result


def run_unjudged(function: Any, args: Any, destination: str) -> Any:
    """For a function whose arguments have been checked as a whole: the CPU computes it in another way."""
    machine.thread.judging = False
    try:
        return run(function, args, {}, destination)
    finally:
        machine.thread.judging = True


def _check_double(tensor: torch.Tensor, inputs: list[torch.Tensor]) -> None:
    """`mps/EmptyTensor.cpp`. Only the first float64 tensor is at fault: those computed from it follow."""
    if not facts(tensor).device.startswith("mps"):
        return
    doubles = [given for given in inputs if given.dtype in _DOUBLES]
    if not any(facts(given).device.startswith("mps") for given in doubles):
        culprit = doubles[0] if doubles else None
        violations.refuse("float64", "mps has no float64", "convert with `.float()` before it reaches mps", culprit)


def move(tensor: torch.Tensor, destination: str, dtype: Any = None, copy: bool = False, **options: Any) -> torch.Tensor:
    """Like the real `.to()`: the tensor itself if nothing changes, else a copy that is no leaf."""
    source = device_of(tensor)
    options |= {"dtype": dtype or tensor.dtype, "copy": copy or source != destination}
    moved = run(compat.TensorBase.to, (tensor,), options, destination)
    if source != destination:
        facts(moved).parent = None
        if moved.grad_fn is not None:
            moved.grad_fn.register_hook(lambda gradients, _: _carry_back(gradients, source))
    return moved


def _carry_back(gradients: tuple[torch.Tensor | None, ...], source: str) -> tuple[torch.Tensor | None, ...]:
    with compat.functions_off():
        return tuple(None if gradient is None else move(gradient, source) for gradient in gradients)
