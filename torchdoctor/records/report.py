"""The result of a diagnosis, with all that a reporter needs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from torchdoctor.records.batch import NoSpread, Spread
from torchdoctor.records.common import Span
from torchdoctor.records.fault import Family, Related, Severity
from torchdoctor.records.fixes import Fix, Mend
from torchdoctor.records.loop import RunSummary
from torchdoctor.records.memory import Iterations, Parameters, Repeats
from torchdoctor.records.progress import Given, Remark
from torchdoctor.records.proofs import Grid, Proved
from torchdoctor.records.reasons import Reason
from torchdoctor.records.stand_ins import StandIn
from torchdoctor.records.structure import ModuleTree

if TYPE_CHECKING:  # a plan's report holds one of these in turn
    from torchdoctor.records.plan import Memory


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
    fingerprint: str = ""  # the same in every run, wherever its line moves to
    grid: Grid | None = None
    mends: tuple[Mend, ...] = ()  # not yet tried
    fix: Fix | None = None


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
    reasons: tuple[Reason, ...]
    given: tuple[Given, ...] = ()
    parameters: Parameters | None = None
    peak_bytes: int | None = None
    iterations: Iterations | None = None
    repeats: Repeats | None = None
    verdicts: tuple[Verdict, ...] = ()
    spread: Spread | NoSpread | None = None
    remarks: tuple[Remark, ...] = ()
    run: RunSummary | None = None
    at: Span | None = None
    tree: ModuleTree | None = None
    memory: "Memory | None" = None  # where the peak goes
    growth: float | None = None  # since the baseline: 0.1 for 10%
    outgrown: bool = False
    gap_in_baseline: bool = False
    stand_ins: tuple[StandIn, ...] = ()
    proved: tuple[Proved, ...] = ()


@dataclass(frozen=True)
class Hidden:
    """What comments and the baseline keep out of a report."""

    suppressed: tuple[Finding, ...] = ()
    baselined: tuple[Finding, ...] = ()
    fixed: int = 0  # in the baseline, and no longer seen
    baseline: str | None = None
    updated: bool = False


Detail = Literal["quiet", "normal", "verbose"]


@dataclass(frozen=True)
class Report:
    command: str
    targets: tuple[TargetReport, ...]
    findings: tuple[Finding, ...]
    exit_status: int
    hidden: Hidden = Hidden()
    fail_on: Severity = Severity.WARNING
    detail: Detail = "normal"
    fixing: Literal["diff", "fix"] | None = None
    fixed: tuple[Finding, ...] = ()  # those that `--fix` has mended
