"""What the Python API returns: a small, lasting view of a report."""

import io
import json
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from torchdoctor import reporters
from torchdoctor.records.plan import PlanReport
from torchdoctor.records.report import Report
from torchdoctor.reporters import reasons

Whole = TypeVar("Whole", Report, PlanReport)


@dataclass(frozen=True)
class Finding:
    rule: str
    family: str
    severity: Literal["error", "warning", "note"]
    message: str
    help: str
    file: str
    line: int
    column: int
    devices: tuple[str, ...]


class _Result(Generic[Whole]):
    def __init__(self, report: Whole) -> None:
        self._report: Whole = report

    @property
    def exit_status(self) -> int:
        """What the command would exit with."""
        return self._report.exit_status

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    def assert_ok(self) -> None:
        """Raise an AssertionError that holds the whole report, unless `ok`."""
        __tracebackhide__ = True  # pytest then shows the caller's line, not this one
        if not self.ok:
            raise AssertionError(f"torchdoctor:\n{self}")

    def render(self, format: str = "text") -> str:
        """In any of the command's formats."""
        write = reporters.named(format, "write" if isinstance(self._report, Report) else "write_plans")
        write(self._report, stream := io.StringIO())
        return stream.getvalue()

    def to_dict(self) -> dict[str, Any]:
        """What `--format json` prints."""
        document: dict[str, Any] = json.loads(self.render("json"))
        return document

    def __bool__(self) -> bool:
        """Or `assert torchdoctor.check(...)` could never fail."""
        return self.ok

    def __repr__(self) -> str:
        return self.render().rstrip("\n")

    def _repr_html_(self) -> str:
        from torchdoctor.reporters.formats import html

        return html.fragment(self._report)


class CheckResult(_Result[Report]):
    @property
    def findings(self) -> tuple[Finding, ...]:
        """The gravest first."""
        fields = Finding.__dataclass_fields__
        described = ({**found, "devices": tuple(found["devices"])} for found in self.to_dict()["findings"])
        return tuple(Finding(**{name: found[name] for name in fields}) for found in described)

    @property
    def status(self) -> Literal["checked", "partial", "not_checked"]:
        return self._report.targets[0].status

    @property
    def reason(self) -> str | None:
        """Why the status is not `checked`."""
        return reasons.joined(self._report.targets[0].reasons)


class MemplanResult(_Result[PlanReport]):
    """Sizes are bytes, and None where there is no plan."""

    @property
    def fits(self) -> bool | None:
        """None with no budget, or when a part of the peak is unknown."""
        return self._report.plans[0].fits

    @property
    def parameters(self) -> int | None:
        return self._report.plans[0].parameters

    @property
    def peak_allocated_bytes(self) -> int | None:
        memory = self._report.plans[0].memory
        return memory.allocated if memory else None

    @property
    def peak_reserved_bytes(self) -> int | None:
        memory = self._report.plans[0].memory
        return memory.reserved if memory else None

    @property
    def max_batch(self) -> int | None:
        return self._report.plans[0].max_batch

    @property
    def reason(self) -> str | None:
        """Why there is no plan, or only a lower bound."""
        return reasons.joined([self._report.plans[0].reason])
