"""Why something was not checked. `reporters/reasons.py` has the words. Baselines store the codes: never rename one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Span

Code = Literal[
    "exception", "missing-package", "missing-module", "only-a-folder", "skipped-statement", "needs-gpu", "old-torch",
    "unwatchable", "device-refused", "other-device", "unreadable", "skipped-cell", "too-many-models", "no-model",
    "not-a-model", "flag-does-not-fit", "not-built", "forward-failed", "forward-is-a-stub", "no-guess-ran",
    "guess-gives-nan", "untraced-nan", "no-values", "probe-failed", "broken-backward", "raised", "killed", "exited",
    "unfinished", "timeout", "interrupted", "internal-error", "script-exited", "script-stopped", "needs-network",
    "needs-writes", "needs-ranks", "unwatched-processes", "oversized", "no-plan", "needs-data", "stood-in",
    "no-stand-in-fits", "needs-arguments", "needs-settings", "no-step", "stuck", "device-assertion", "disk-full",
]  # fmt: skip


@dataclass(frozen=True)
class Reason(Observation):
    code: Code
    subject: str = ""  # what tells two reasons of one code apart, such as the package that is missing
    detail: str = ""  # what does not
    at: Span | None = None
    cause: "Reason | None" = None

    def identity(self) -> Iterator[str]:
        """The same in every run, wherever a line moves to and however it is worded."""
        yield f"{self.code}: {self.subject}" if self.subject else self.code
        yield from self.cause.identity() if self.cause else ()


@dataclass(frozen=True)
class Gap(Reason):
    """A probe that applies could not run. With `total`, not even forward did."""

    total: bool = False
    minor: bool = False  # likely to follow from another reason, and not worth telling beside one

    @classmethod
    def of(cls, reason: Reason, total: bool = False, minor: bool = False) -> "Gap":
        return cls(reason.code, reason.subject, reason.detail, reason.at, reason.cause, total, minor)


class Unchecked(Exception):
    """The work cannot go on, and that may be no fault of the user's code."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.code, reason.subject, reason.detail)
        self.reason = reason


class CannotPlan(Unchecked):
    """What `memplan` was asked for does not suit this model."""

    def __init__(self, why: str) -> None:
        super().__init__(Reason("no-plan", detail=why))
