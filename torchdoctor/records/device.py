"""Observations about where tensors live."""

from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Operand, Operation, Span

HolderKind = Literal["module", "parameter", "derived", "tensor", "registered", "fresh"]


@dataclass(frozen=True)
class Holder:
    """How a model holds something. Every kind but "registered" is out of sight of `.to()` and `.parameters()`."""

    kind: HolderKind
    path: str
    container: str | None
    at: Span | None


@dataclass(frozen=True)
class Unregistered(Observation):
    """A module or trainable tensor that forward uses and the model does not own."""

    holder: Holder
    trainable: int  # how many numbers no optimizer would see
    has_mode: bool = False  # it behaves differently in eval, which will never reach it
    made_by: str | None = None


@dataclass(frozen=True)
class Mismatch(Observation):
    """Tensors on different devices met. `stray` is the one left behind, and `source` the call that it stems from."""

    operation: Operation
    operands: tuple[Operand, ...]
    stray: Operand
    source: Operation | None
    holder: Holder | None
    handed_over: Span | None = None  # where a loop passes the stray on, if it is a batch of data


RefusalKind = Literal["needs-cpu", "float64", "missing-kernel", "unsupported", "cudnn-eval"]


@dataclass(frozen=True)
class Refusal(Observation):
    """The device would refuse an operation that the CPU accepts."""

    kind: RefusalKind
    operation: Operation
    detail: str
    remedy: str = ""
    cause: Span | None = None


@dataclass(frozen=True)
class CudnnOutputChanged(Observation):
    layer: Operation
    change: Operation


@dataclass(frozen=True)
class DeviceFailed(Observation):
    """A real device has given out. Its job has ended, and starts again on a simulated one."""

    device: str
    cause: Literal["unusable", "full", "assertion"]
    text: str

    @property
    def explanation(self) -> str:
        what = {"unusable": "cannot be used", "full": "ran out of memory", "assertion": "failed an assertion"}
        return f"the real {self.device} device {what[self.cause]} ({self.text})"
