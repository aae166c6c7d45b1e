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
    others_learn: bool
    are_loaded: bool = False
    in_eval_mode: bool = False
    feeds_learners: bool = False  # what was cut off goes into layers that learn
    is_compared: bool = False  # with something that has a gradient
    has_twin: bool = False  # parameters of the same shapes learn, neither before the cut nor after it


@dataclass(frozen=True)
class UnusedParameters(Observation):
    """Parameters of one layer that never reach the output."""

    owner: Weight
    weights: tuple[Weight, ...]
    called: Span | None  # where it ran, if it did and its result was dropped
    reachable: bool  # its result is handed out or kept, or a path that was not taken reads it


@dataclass(frozen=True)
class ZeroGradient(Observation):
    """Parameters whose gradient was exactly zero at every step, wholly or in `part`."""

    weights: tuple[Weight, ...]
    used: Span | None
    part: str | None
    path_varies: bool
    in_last_block: bool  # of a list, whose block before it learns
    size_is_fixed: bool = False  # the model takes no larger input
    blocked_by: Weight | None = None  # a frozen matrix of zeros beside them, and the line that zeroed it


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


@dataclass(frozen=True)
class UnoptimisedTerm(Observation):
    term: Operation
    lost: Operation  # where its way to the gradient ends
    how: Literal["cut", "unused", "left out"]


@dataclass(frozen=True)
class LoneStep(Observation):
    """A softmax had one step to weigh, and would have had more of a larger input."""
