"""The result of `memplan`, with all that a reporter needs. Sizes are bytes on one device."""

import itertools
from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.allocations import Assumption, Confidence, PhaseName
from torchdoctor.records.common import Operation, Span
from torchdoctor.records.progress import Given
from torchdoctor.records.reasons import Reason
from torchdoctor.records.report import Detail, Report
from torchdoctor.records.scenario import AS_WRITTEN, Card, Scenario
from torchdoctor.records.stand_ins import StandIn


@dataclass(frozen=True)
class Breakdown:
    """The first five add up to the allocated peak, and with the slack to the reserved one."""

    parameters: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    activations: int = 0
    temporaries: int = 0
    allocator_slack: int = 0
    context: int = 0


@dataclass(frozen=True)
class ModuleShare:
    """What one module holds at the peak, its children left out."""

    path: str
    kind: str
    built: Span | None
    size: int
    activations: int  # the part of `size` that is neither weights, their gradients nor optimizer state


@dataclass(frozen=True)
class LineShare:
    at: Span
    source: str
    size: int
    tensors: int


@dataclass(frozen=True)
class Moment:
    """The highest point in one slice of a step."""

    phase: PhaseName
    allocated: int
    reserved: int


@dataclass(frozen=True)
class Request:
    """One allocation: the one that reaches the peak, or the first that the budget refuses."""

    size: int
    phase: PhaseName
    step: int
    operation: Operation
    source: str = ""  # the text of its line


@dataclass(frozen=True)
class Memory:
    allocated: int
    reserved: int
    breakdown: Breakdown
    modules: tuple[ModuleShare, ...] = ()  # all of them, largest first
    lines: tuple[LineShare, ...] = ()  # the same
    timeline: tuple[Moment, ...] = ()  # through the step that holds the peak
    peak: Request | None = None
    device: str = "cuda"
    # The most that tensors alone hold, and whose they are then. Workspaces would drown a small model in these.
    tensors: int = 0
    tensor_modules: tuple[ModuleShare, ...] = ()

    @property
    def needed(self) -> int:
        return self.reserved + self.breakdown.context


@dataclass(frozen=True)
class StepTime:
    """An estimate. Under `--generate`, a step is the prefill and every new token."""

    seconds: float
    bound: Literal["compute", "memory", "launches"]
    samples_per_second: float | None = None  # over all the cards
    tokens_per_second: float | None = None
    epoch_seconds: float | None = None


@dataclass(frozen=True)
class Remedy:
    """A change that was seen to make the model fit."""

    title: str
    flags: str
    code: str
    needed: int
    by_formula: bool = False
    saves: int = 0
    time_ratio: float | None = None  # of a sample, against the plan's own


@dataclass(frozen=True)
class Host:
    needed: int
    available: int


@dataclass(frozen=True)
class Plan:
    target: str
    file: str | None  # None for an expression or `hf:`
    device: str
    at: Span | None = None  # the model's definition
    scenario: Scenario = AS_WRITTEN
    budget: Card | None = None
    memory: Memory | None = None  # None when there is no plan
    reason: Reason | None = None  # why there is no plan, or only a lower bound
    given: tuple[Given, ...] = ()
    inputs: tuple[str, ...] = ()  # as traced, after `--batch` and `--seq-len`
    batch: int | None = None
    parameters: int | None = None
    parameter_bytes: int | None = None
    fits: bool | None = None
    short_by: int | None = None
    runs_out: Request | None = None
    max_batch: int | None = None  # 0 when not even one sample fits
    max_context: int | None = None  # under `--generate`: the prompt and the new tokens
    time: StepTime | None = None
    remedies: tuple[Remedy, ...] = ()  # the least intrusive first
    tried: tuple[str, ...] = ()  # the changes that were not enough
    cards: tuple[Card, ...] = ()  # with no budget: the smallest that fit
    host: Host | None = None
    assumptions: tuple[Assumption, ...] = ()
    confidence: Confidence = "high"
    stand_ins: tuple[StandIn, ...] = ()
    unaccepted: Reason | None = None  # the script would not run as it is


_UNJUDGED = Report("memplan", (), (), 0)


@dataclass(frozen=True)
class PlanReport:
    plans: tuple[Plan, ...]
    exit_status: int
    report: Report = _UNJUDGED  # the same as findings, for the CI formats
    detail: Detail = "normal"
    is_survey: bool = False  # `--gpu all`: each target has a plan for each card

    @property
    def deciding(self) -> tuple[Plan, ...]:
        """In a survey, a target is judged by the first card that it fits, or else by the one that it comes nearest."""
        if not self.is_survey:
            return self.plans
        targets = itertools.groupby(self.plans, lambda plan: (plan.file, plan.target))
        return tuple(
            min(plans, key=lambda plan: (not plan.fits, not plan.memory, plan.short_by or 0)) for _, plans in targets
        )
