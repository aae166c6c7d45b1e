"""Observations about what learns."""

from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Layer, Observation, Operation, Span, Weight

CutKind = Literal["data", "detach", "numpy", "python", "rewrap", "no_grad", "function", "flat", "discrete"]


@dataclass(frozen=True)
class GraphCut(Observation):
    """Parameters shape the output, and their gradient stops here."""

    kind: CutKind
    operation: Operation
    tensor: str
    starved: tuple[Weight, ...]
    deliberate: bool


@dataclass(frozen=True)
class UnusedParameters(Observation):
    """Parameters of one layer that never reach the output."""

    owner: str
    built: Span | None
    weights: tuple[Weight, ...]
    called: Span | None  # where it ran, if it did and its result was dropped
    referenced: bool  # other code reads it, on a path that was not taken


@dataclass(frozen=True)
class ZeroGradient(Observation):
    """Parameters whose gradient was exactly zero at every step, wholly or in `part`."""

    weights: tuple[Weight, ...]
    used: Span | None
    part: str | None = None
    excuse: str | None = None  # why this may be no fault


@dataclass(frozen=True)
class DeadInitialisation(Observation):
    """Parameters that learn from a random start, and never from the one that they are given."""

    weights: tuple[Weight, ...]
    initialised: Span | None


@dataclass(frozen=True)
class BuiltInForward(Observation):
    layer: Layer
    every_call: bool


@dataclass(frozen=True)
class InplaceBreak(Observation):
    change: Operation | None
    needed_by: Operation | None
    tensor: str


@dataclass(frozen=True)
class CarriedGraph(Observation):
    """A tensor from an earlier step is still tied to that step's graph, and is used again."""

    holder: str | None
    stored: Span | None
    struck: Span | None
    from_init: bool = False
    freed: Span | None = None  # the earlier backward
    shared: bool = False  # two losses of one step share the graph
