"""Observations about memory."""

from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Operand, Operation, Span


@dataclass(frozen=True)
class Parameters(Observation):
    count: int
    size: int


@dataclass(frozen=True)
class LargeTensor(Observation):
    """One of the largest tensors that were asked for."""

    tensor: Operand
    size: int
    made: Operation
    is_weight: bool


@dataclass(frozen=True)
class StepPeak(Observation):
    """The most that tensors held at once in a training step, and the operation that reached it."""

    size: int
    reached: Operation | None
    step: int = 0  # in which it first went over the budget


@dataclass(frozen=True)
class Iterations(Observation):
    """Memory after each iteration: live tensors, and the whole process."""

    tensor_bytes: tuple[int, ...]
    process_bytes: tuple[int, ...]
    is_steady: bool = False  # they ended early, at one that left everything as it had been


@dataclass(frozen=True)
class Growth(Observation):
    """Something that holds more after every iteration."""

    holder: str
    kind: Literal["collection", "total", "buffer"]
    at: Span | None
    bytes_per_step: int
    nodes_per_step: int
    with_backward: bool
    emptied: Span | None = None
    steps: int = 0  # in a script's own loop: how many it held when last seen, and the peak of memory by then
    peak: int = 0


@dataclass(frozen=True)
class HookGrowth(Observation):
    owner: str
    at: Span | None
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Repeats(Observation):
    """Memory that climbs within one forward, by the same amount for each pass through a layer."""

    layer: str
    at: Span | None
    count: int
    bytes_each: int
