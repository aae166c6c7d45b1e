"""Observations about the same model computed in two ways: in half precision, or on another device."""

from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.numerics import NonFinite

Asker = Literal["user", "file", "nobody"]


@dataclass(frozen=True)
class HalfNonFinite(Observation):
    """Under autocast a NaN or Inf arrives somewhere, and in float32 none does."""

    dtype: str
    asked_by: Asker
    seen: NonFinite


@dataclass(frozen=True)
class HalfRefused(Observation):
    """An operation fails under autocast, and runs in float32."""

    dtype: str
    asked_by: Asker
    operation: Operation
    detail: str
    remedy: str = ""


@dataclass(frozen=True)
class Disagreement(Observation):
    """A result differs between the reference and the device. Differences are relative to the tensor's norm."""

    reference: str
    device: str
    reached: str
    difference: float
    tolerance: float
    first: Operation | None
    in_backward: bool
