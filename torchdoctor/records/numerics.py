"""Observations about NaN and Inf."""

from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Operation, Span, Weight


@dataclass(frozen=True)
class NonFinite(Observation):
    """NaN or Inf reached an output or a gradient."""

    value: Literal["NaN", "Inf"]
    born: Operation
    kernel: str  # the ATen operator, which says more than `__truediv__` or a layer's name
    in_backward: bool
    operands: str
    path: tuple[Operation, ...]
    reached: str
    dtype: str = "f32"
    mask: Operation | None = None  # where the deliberate infinity that became NaN was written
    edge: str | None = None  # the edge input that provoked it, if ordinary ones did not
    step: int | None = None  # of a script's own loop
    losses: tuple[float, float] | None = None  # the first and the last finite one, if training had diverged
    optimizer: Span | None = None


@dataclass(frozen=True)
class NonFiniteInput(Observation):
    name: str
    count: int
    total: int
    at: Span | None
    value: Literal["NaN", "Inf"] = "NaN"
    used: Span | None = None
    step: int | None = None
    reached: str | None = None  # the loss or a weight, in a script's own loop


@dataclass(frozen=True)
class Uninitialised(Observation):
    weight: Weight
    count: int
    total: int
    may_be_loaded: bool = False  # code that has not run loads a checkpoint into it
