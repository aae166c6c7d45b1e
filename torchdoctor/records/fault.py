"""What a rule says."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from torchdoctor.records.common import Span
from torchdoctor.records.fixes import Mend
from torchdoctor.records.proofs import Grid


class Family(str, Enum):
    MEMORY = "memory"
    DEVICE = "device"
    NUMERICS = "numerics"
    BATCH = "batch"
    GRADIENT = "gradient"
    MODE = "mode"
    LEAK = "leak"
    STATE = "state"
    DATAFLOW = "dataflow"
    LOSS = "loss"
    OPTIMIZER = "optimizer"
    DATA = "data"
    DISTRIBUTED = "distributed"
    SPEED = "speed"
    CRASH = "crash"
    SUPPRESSION = "suppression"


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
    """`at` is the cause; None stands for the model's own definition."""

    message: str
    at: Span | None
    help: str
    label: str = ""
    notes: tuple[str, ...] = ()
    related: tuple[Related, ...] = ()
    severity: Severity = Severity.ERROR
    for_any_input: bool = False  # so a guessed input does not weaken it
    meant: str | None = None  # why it may be deliberate, from `rules/_intent.py`; that makes it a note
    grid: Grid | None = None
    mends: Iterable[Mend] = ()  # the likeliest first. A generator costs nothing until the fault is reported
