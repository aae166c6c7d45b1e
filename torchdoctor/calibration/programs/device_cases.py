"""Small programs, each with the fault that a device should find in it, or none.

`torchdoctor calibrate` also runs them on hardware. They assert what they expect to see.
"""

import hashlib
import importlib
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

DEVICE = os.environ.get("CASE_DEVICE", "cuda")
BOTH = ("cuda", "mps")
_MODULES = ("placement_cases", "training_cases", "script_cases")
_cases = {}


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable
    source: str
    faults: dict  # for each device that it applies to, the kind of fault or None
    gpus: int = 1
    on_hardware: bool = True  # false where it asserts something that is true of the simulator alone

    @property
    def fingerprint(self):
        return hashlib.sha256(self.source.encode()).hexdigest()[:12]


def add(found):
    assert found.name not in _cases, found.name
    _cases[found.name] = found


def case(fault=None, *, devices=BOTH, gpus=1, on_hardware=True, **faults):
    def register(function):
        expected = {device: faults.get(device, fault) for device in devices}
        add(Case(function.__name__, function, inspect.getsource(function), expected, gpus, on_hardware))
        return function

    return register


def cases_for(device):
    for module in _MODULES:
        importlib.import_module(module)
    return [found for found in _cases.values() if device in found.faults]


def gpu(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def cpu(*shape, **options):
    return torch.randn(shape, device="cpu", **options)


def on(*tensors, device=None):
    wanted = torch.device(device or f"{DEVICE}:0")
    assert [tensor.device for tensor in tensors] == [wanted] * len(tensors)


def on_cpu(*tensors):
    on(*tensors, device="cpu")
