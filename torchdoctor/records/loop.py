"""Observations about a script's own loop: its summary, and the faults that only a loop can have."""

from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Operand, Operation, Span, Weight

StepKind = Literal["update", "backward", "forward"]
Phase = Literal["data", "forward", "backward", "optimizer", "rest"]


@dataclass(frozen=True)
class Printed(Observation):
    """A piece of the script's standard output and standard error."""

    data: bytes


@dataclass(frozen=True)
class Diverted(Observation):
    """The script wrote or removed this file, and only the scratch folder changed."""

    path: str


@dataclass(frozen=True)
class Step(Observation):
    """A loop that never changes a weight is counted by its backward passes, or else by its forward passes."""

    repeatable = True
    kind: StepKind
    number: int
    size: int
    loss: float | None = None
    gradient_norm: float | None = None
    skipped: bool = False  # by a GradScaler


@dataclass(frozen=True)
class RunSummary(Observation):
    """How the run went. The supervisor fills in the steps and the writes, which are sent as they happen."""

    ending: Literal["finished", "limit", "stopped"] = "stopped"
    epochs: int = 0
    validations: int = 0
    backwards: int = 0
    updaters: tuple[str, ...] = ()
    peak: int = 0
    on_accelerator: bool = False
    ranks: int = 1
    seconds: tuple[tuple[Phase, float], ...] = ()  # of the median step, in each phase
    steps: tuple[Step, ...] = ()
    writes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Interim(Observation):
    """What holds so far, and a later step may refute. Each replaces the last one from its rank."""

    repeatable = True
    rank: int
    observations: tuple[Observation, ...]


@dataclass(frozen=True)
class FailedAfterCut(Observation):
    """The script failed after a DataLoader was cut short, and perhaps for that reason."""


@dataclass(frozen=True)
class Probed(Observation):
    """What a probe saw of a model that was captured from the script."""

    observation: Observation


@dataclass(frozen=True)
class CannotFork(Observation):
    """There are models to probe, and that takes a job of its own."""


@dataclass(frozen=True)
class Uncleared(Observation):
    """Gradients that one step had applied were still part of the next."""

    weights: tuple[Weight, ...]
    backward: Span | None
    stepped: Span | None
    stale_steps: int
    steps: int
    by_hand: bool


@dataclass(frozen=True)
class Unoptimised(Observation):
    """Parameters that get gradients and that nothing updates."""

    weights: tuple[Weight, ...]
    updater: Span | None
    built_later: bool
    holds_others: bool = False  # the optimizer has parameters that the loss never reaches
    are_loaded: bool = False
    in_eval_mode: bool = False
    are_copies: bool = False  # of a model that is trained


IdleReason = Literal[
    "never-stepped", "no-backward", "cleared", "zero-rate", "frozen", "unreached", "rounded", "stale", "rebound"
]


@dataclass(frozen=True)
class IdleOptimizer(Observation):
    kind: str
    reason: IdleReason
    count: int
    built: Span | None
    stepped: Span | None
    cause: Span | None = None


@dataclass(frozen=True)
class Broadcast(Observation):
    """A column met a row, and every pair of the two was then averaged or summed."""

    operation: Operation
    operands: tuple[Operand, Operand]
    shape: tuple[int, ...]
    reduced: Operation | None = None


@dataclass(frozen=True)
class WrongMode(Observation):
    """A model ran in the mode that does not fit what was done with its result."""

    model: str
    in_training_mode: bool
    layers: tuple[str, ...]  # the kinds that behave differently
    at: Span | None
    switched: Span | None  # the last `.train()` or `.eval()`
    used: Span | None  # where the result was scored, or the weights updated
    resampled: bool = False  # it ran several times on one input
    mode_serves_both: bool = False  # it was also trained in training mode, or evaluated in this one


@dataclass(frozen=True)
class Resampled(Observation):
    """A model in eval mode ran several times on one input."""


@dataclass(frozen=True)
class UnusedGraph(Observation):
    """Evaluation recorded a graph that no backward ever used."""

    model: str
    at: Span | None
    repeated: bool
    size: int


@dataclass(frozen=True)
class DroppedMove(Observation):
    operation: Operation
    tensor: Operand
    destination: str
