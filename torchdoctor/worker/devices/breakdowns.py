"""A real device that is present may be busy, full or too old. Then its job ends, and is done again by simulation."""

import os
import re
from typing import Any

import torch

from torchdoctor import system
from torchdoctor.records.device import DeviceFailed
from torchdoctor.records.progress import FellBack
from torchdoctor.records.reasons import Gap
from torchdoctor.worker import channel, compat, patches
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.tracer import Observer, tracer

_UNUSABLE = re.compile(
    r"busy or unavailable|no kernel image|driver on your system is too old|driver version is insufficient"
    r"|unsupported toolchain|forward compatibility|unsupported display driver|ECC error|CUDA unknown error"
    r"|CUDA driver initialization failed|No (CUDA|HIP) GPUs|no NVIDIA driver|invalid device function"
    r"|STATUS_(NOT_INITIALIZED|ARCH_MISMATCH)|not compatible with devices|not (compiled with|linked with support)"
)
_FULL = re.compile(r"(CUDA|HIP|MPS backend)( error:)? out of memory|STATUS_ALLOC_FAILED")
_ASSERTION = re.compile(r"device-side assert|illegal memory access")
OTHERS_SHARE = 0.2  # of a card: more than a context and a desktop take


def breakdown_in(error: BaseException, kind: str) -> DeviceFailed | None:
    text = " ".join(str(error).partition("\n")[0].partition(". ")[0].split())
    for cause, pattern in ("assertion", _ASSERTION), ("full", _FULL), ("unusable", _UNUSABLE):
        if pattern.search(str(error)):
            return DeviceFailed(kind, cause, text)  # type: ignore[arg-type]
    return None


def trial(kind: str) -> DeviceFailed | None:
    """It starts the device, which a job may not do before its script has chosen one."""
    with channel.tolerating() as failed:
        (torch.ones(8, 8, device=kind) @ torch.ones(8, 8, device=kind)).sum().item()
    return (breakdown_in(failed[0], kind) or DeviceFailed(kind, "unusable", str(failed[0]))) if failed else None


class Breakdowns(Observer):
    """`is_scripts`: a script that fills a free card by itself has a fault, which a simulation would not show."""

    def __init__(self, kind: str, is_scripts: bool) -> None:
        self._kind, self._is_scripts = kind, is_scripts

    def install(self) -> None:
        tracer.add(self)
        patches.around(torch.cuda, compat.STARTS_CUDA, "set_device", "synchronize")(self._guarded)
        patches.around(torch.mps, "synchronize")(self._guarded)

    def _guarded(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return real(*args, **kwargs)
        except Exception as error:
            self._end_for(error)
            raise

    def failed(self, call: Call, error: Exception) -> None:
        self._end_for(error)

    def _end_for(self, error: Exception) -> None:
        found = breakdown_in(error, self._kind)
        if found and not (found.cause == "full" and self._is_scripts and self._has_it_to_itself()):
            channel.mute()(found)
            system.kill_own_children()
            os._exit(0)

    def _has_it_to_itself(self) -> bool:
        with channel.tolerating():
            if self._kind == "mps":
                return bool(torch.mps.current_allocated_memory())
            if held := torch.cuda.memory_reserved():
                free, total = torch.cuda.mem_get_info()
                return bool(total - free - held < OTHERS_SHARE * total)
        return False


def tell_of(failure: DeviceFailed) -> None:
    channel.send(FellBack(f"{failure.explanation}, so it was simulated"))
    if failure.cause == "assertion":  # the CPU's own check usually names the line; if not, this is no all-clear
        channel.send(Gap("device-assertion", failure.device, minor=True))
