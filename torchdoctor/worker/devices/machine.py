"""The pretend machine, and the tags that place a storage in it. Call these with torch functions off."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from torchdoctor.records.reasons import Reason
from torchdoctor.records.units import GIB
from torchdoctor.worker import compat
from torchdoctor.worker.tracing.storages import Facts, facts

HOST = "cpu"
# A temporary that C++ made on "its input's device", which we cannot see. It adopts the device of whatever it meets.
ADRIFT = "adrift"
ACCELERATORS = ("cuda", "mps")
REASON = "_torchdoctor_reason"  # on an exception that says nothing about the user's code
_BLOCK = 512  # `c10/core/AllocatorConfig.h`: every request is rounded up to this


class Unsimulated(RuntimeError):
    """The code has reached something that cannot run on this machine."""

    def __init__(self, reason: Reason, text: str) -> None:
        super().__init__(text)
        vars(self)[REASON] = reason


class _Thread(threading.local):
    index = 0  # `torch.cuda.set_device`
    call: Any = None  # the C++ function now running for Python code; None in built-in backward formulas
    destination: str | None = None  # the device that this call was asked for
    judging = True
    half_transform = False  # an FFT of float16 values is running, in float32
    last = HOST


@dataclass
class Usage:
    """The bytes that tensors hold on one pretend device."""

    now: int = 0
    peak: int = 0
    cached: int = 0  # the most since `empty_cache`


class Machine:
    def __init__(self) -> None:
        self.kind = HOST
        self.simulated = False
        self.retarget = False
        self.stands_in = False  # the code never names this accelerator, so it answers for the one that is named
        self.has_compiled = False  # the user's code has called `torch.compile`
        self.count = 1
        self.name = "simulated GPU"
        self.memory = 16 * GIB
        self.capability = (8, 0)
        self.thread = _Thread()
        self.initialised_in: int | None = None
        self.default_type_device: str | None = None  # `set_default_tensor_type`
        self.generators: dict[int, str] = {}
        self.usage: defaultdict[str, Usage] = defaultdict(Usage)

    def tag_for(self, device: Any) -> str | None:
        """None for a device that is left alone, such as meta."""
        device = torch.device(self.kind, device) if isinstance(device, int) else torch.device(device)
        if device.type not in ACCELERATORS:
            return HOST if device.type == HOST else None
        if not self.retarget and device.type != self.kind:
            raise Unsimulated(Reason("other-device", device.type, self.kind), f"{device.type} is not available here")
        self.initialised_in = self.initialised_in or os.getpid()
        if self.retarget or self.kind == "mps":
            return f"{self.kind}:0"
        index = self.thread.index if device.index is None else device.index
        self.count = max(self.count, index + 1)  # nothing says how many GPUs the user's own machine has
        return f"{self.kind}:{index}"

    def device_count(self) -> int:
        if self.retarget or self.kind != "cuda":
            return 1
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip(", ").count(",") + 1
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        return max(self.count, visible, int(ranks) if ranks.isdecimal() else 1)

    def default_device(self) -> Any:
        """Where a factory puts its result when it is not told. None for the CPU."""
        return compat.default_device() or self.default_type_device


machine = Machine()


def is_accelerator(tag: str) -> bool:
    return tag != HOST and tag != ADRIFT


def device_of(tensor: torch.Tensor) -> str:
    """As Python code should see it."""
    tag = facts(tensor).device
    return machine.thread.last if tag == ADRIFT else tag


def place(tensor: torch.Tensor, tag: str) -> None:
    if (known := facts(tensor)).device == tag or tensor.is_meta:
        return
    place_storage(known, tag)
    if type(tensor) is not torch.Tensor:
        for inner in compat.wrapped_tensors(tensor):
            place(inner, tag)
    if tensor.layout is not torch.strided:
        for indices in compat.sparse_indices(tensor):
            place_storage(facts(indices), tag)


def place_storage(known: Facts, tag: str) -> None:
    release(known)
    known.device = tag
    if tag != HOST and tag != ADRIFT:
        usage, known.counted = machine.usage[tag], -(-known.size // _BLOCK) * _BLOCK
        usage.now = now = usage.now + known.counted
        if now > usage.peak:
            usage.peak = now
        if now > usage.cached:
            usage.cached = now


def release(known: Facts) -> None:
    if known.counted:
        machine.usage[known.device].now -= known.counted
        known.counted = 0


def prevailing(tags: Iterable[str]) -> str:
    """Where a result goes: the first accelerator, else the host, else nowhere yet."""
    result = ADRIFT
    for tag in tags:
        if tag == HOST:
            result = HOST
        elif tag != ADRIFT:
            return tag
    return result
