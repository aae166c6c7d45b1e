"""The pretend machine, and the tags that place a storage in it. Call these with torch functions off."""

import os
import threading
from collections.abc import Iterable
from typing import Any

import torch

from torchdoctor.worker import compat
from torchdoctor.worker.tracing.storages import facts

HOST = "cpu"
# A temporary that C++ made on "its input's device", which we cannot see. It adopts the device of whatever it meets.
ADRIFT = "adrift"
ACCELERATORS = ("cuda", "mps")


class _Thread(threading.local):
    index = 0  # `torch.cuda.set_device`
    call: Any = None  # the C++ function now running for Python code; None in built-in backward formulas
    destination: str | None = None  # the device that this call was asked for
    judging = True
    last = HOST


class Machine:
    def __init__(self) -> None:
        self.kind = HOST
        self.simulated = False
        self.retarget = False
        self.stands_in = False  # the code never names this accelerator, so it answers for the one that is named
        self.count = 1
        self.thread = _Thread()
        self.initialised_in: int | None = None
        self.generators: dict[int, str] = {}

    def tag_for(self, device: Any) -> str | None:
        """None for a device that is left alone, such as meta."""
        device = torch.device(self.kind, device) if isinstance(device, int) else torch.device(device)
        if device.type not in ACCELERATORS:
            return HOST if device.type == HOST else None
        if self.retarget:
            return f"{self.kind}:0"
        if device.type != self.kind:
            raise RuntimeError(f"{device.type} is not available: torchdoctor is simulating a machine with {self.kind}")
        if self.initialised_in is None:
            self.initialised_in = os.getpid()
        elif self.initialised_in != os.getpid() and self.kind == "cuda":
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess: use the 'spawn' start method")
        return f"{self.kind}:{self.thread.index if device.index is None else device.index}"


machine = Machine()


def is_accelerator(tag: str) -> bool:
    return tag != HOST and tag != ADRIFT


def device_of(tensor: torch.Tensor) -> str:
    """As Python code should see it."""
    tag = facts(tensor).device
    return machine.thread.last if tag == ADRIFT else tag


def place(tensor: torch.Tensor, tag: str) -> None:
    if tensor.is_meta:
        return
    facts(tensor).device = tag
    if tensor.layout != torch.strided:
        for indices in compat.sparse_indices(tensor):
            facts(indices).device = tag


def prevailing(tags: Iterable[str]) -> str:
    """Where a result goes: the first accelerator, else the host, else nowhere yet."""
    result = ADRIFT
    for tag in tags:
        if tag == HOST:
            result = HOST
        elif tag != ADRIFT:
            return tag
    return result
