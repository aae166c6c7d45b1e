"""The result of a diagnosis, with all that a reporter needs."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

from torchdoctor.records.batch import NoSpread, Spread
from torchdoctor.records.common import Span
from torchdoctor.records.loop import Course
from torchdoctor.records.memory import Iterations, Parameters, Repeats
from torchdoctor.records.progress import Given


class Family(str, Enum):
    MEMORY = "memory"
    DEVICE = "device"
    NUMERICS = "numerics"
    BATCH = "batch"
    GRADIENT = "gradient"
    MODE = "mode"
    CRASH = "crash"


class Severity(str, Enum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"

    @property
    def rank(self) -> int:
        """0 is the gravest."""
        return list(Severity).index(self)


@dataclass(frozen=True)
class Related:
    at: Span | None
    message: str


@dataclass(frozen=True)
class Fault:
    """What a rule says. `at` is the cause; None stands for the model's own definition."""

    message: str
    at: Span | None
    help: str
    label: str = ""
    notes: tuple[str, ...] = ()
    related: tuple[Related, ...] = ()
    severity: Severity = Severity.ERROR
    for_any_input: bool = False  # so a guessed input does not weaken it


@dataclass(frozen=True)
class Excerpt:
    first_line: int
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    rule: str
    family: Family
    severity: Severity
    message: str
    help: str
    target: str
    devices: tuple[str, ...]
    at: Span
    label: str
    notes: tuple[str, ...]
    related: tuple[Related, ...]
    excerpt: Excerpt | None


@dataclass(frozen=True)
class Verdict:
    device: str
    simulated: bool
    outcome: Literal["passed", "failed", "incomplete"]
    rules: tuple[str, ...]


Status = Literal["checked", "partial", "not_checked"]


@dataclass(frozen=True)
class TargetReport:
    name: str
    file: str
    status: Status
    reason: str | None
    given: tuple[Given, ...] = ()
    parameters: Parameters | None = None
    peak_bytes: int | None = None
    iterations: Iterations | None = None
    repeats: Repeats | None = None
    verdicts: tuple[Verdict, ...] = ()
    spread: Spread | NoSpread | None = None
    remarks: tuple[str, ...] = ()
    course: Course | None = None


@dataclass(frozen=True)
class Report:
    command: str
    targets: tuple[TargetReport, ...]
    findings: tuple[Finding, ...]
    exit_status: int
