"""The device that a job runs on: a real one, or CPU tensors whose storages carry a pretend device."""

from typing import Any

import torch

from torchdoctor.worker import compat
from torchdoctor.worker.devices import autocast, calls, propagation, real, shims
from torchdoctor.worker.devices.machine import machine


def is_present(kind: str) -> bool:
    return kind == "cpu" or bool(torch.cuda.is_available() if kind == "cuda" else torch.backends.mps.is_available())


def install(kind: str, simulate: bool, retarget: bool) -> None:
    """For the life of the process. With `retarget`, any accelerator that the code names means this one."""
    machine.kind, machine.retarget = kind, retarget
    machine.simulated = kind != "cpu" and (simulate or not is_present(kind))
    if machine.simulated:
        calls.install()
        propagation.install()
        autocast.install()
    elif retarget:
        real.install()
    shims.install()
    _run_eagerly()


def _run_eagerly() -> None:
    """TorchScript would hide operations from the modes, and dynamo rejects the shims."""
    compat.disable_torchscript()

    def compile_nothing(model: Any = None, **_: Any) -> Any:
        return model if model is not None else lambda function: function

    torch.compile = compile_nothing
    torch.nn.Module.compile = lambda self, *args, **kwargs: None
