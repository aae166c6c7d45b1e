"""Observations about code that did not return."""

from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Operand, Operation, Span
from torchdoctor.records.reasons import Reason

Phase = Literal["construction", "forward", "backward", "eval mode", "the script", "a DataLoader worker"]


@dataclass(frozen=True)
class Raised(Observation):
    """An exception that is the model's own doing, not that of a guess."""

    type: str
    text: str
    during: Phase
    frames: tuple[Span, ...]  # the user's own, innermost first
    operation: Operation | None = None
    operands: tuple[Operand, ...] = ()
    cause: Span | None = None
    detail: str | None = None
    remedy: str | None = None
    on_nan: bool = False  # the script raised it itself, having found NaN or Inf in a tensor


@dataclass(frozen=True)
class Died(Observation):
    """A worker ended without finishing its job."""

    signal: str | None
    status: int | None
    during: str
    at: Span | None
    in_torch: bool = False

    @property
    def reason(self) -> Reason:
        if self.signal:
            return Reason("killed", self.signal, self.during)
        return Reason("exited", detail=f"{self.status} while {self.during}")
