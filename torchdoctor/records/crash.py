"""Observations about code that did not return."""

from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operand, Operation, Span


@dataclass(frozen=True)
class Raised(Observation):
    """An exception that is the model's own doing, not that of a guess."""

    type: str
    text: str
    during: str
    frames: tuple[Span, ...]  # the user's own, innermost first
    operation: Operation | None = None
    operands: tuple[Operand, ...] = ()
    cause: Span | None = None
    detail: str | None = None
    remedy: str | None = None


@dataclass(frozen=True)
class Died(Observation):
    """A worker ended without finishing its job."""

    signal: str | None
    status: int | None
    during: str
    at: Span | None
