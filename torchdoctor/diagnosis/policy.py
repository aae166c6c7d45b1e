"""Which findings the user wants, and what makes the command fail."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchdoctor import rules
from torchdoctor.records.common import UsageError, unknown_name
from torchdoctor.records.report import Family, Finding, Severity, TargetReport


@dataclass(frozen=True)
class Policy:
    select: frozenset[str] = frozenset()
    ignore: frozenset[str] = frozenset()
    fail_on: Severity = Severity.WARNING
    allow_unchecked: bool = False

    @classmethod
    def parse(cls, select: Sequence[str], ignore: Sequence[str], fail_on: str, allow_unchecked: bool) -> "Policy":
        known = [*(family.value for family in Family), *(rule.name for rule in rules.every())]
        for name in *select, *ignore:
            if name not in known:
                raise unknown_name("rule or family", name, known, "`torchdoctor explain` lists them")
        if fail_on not in ("error", "warning"):
            raise UsageError(f"cannot read `--fail-on {fail_on}`: write error or warning")
        return cls(frozenset(select), frozenset(ignore), Severity(fail_on), allow_unchecked)

    def selects(self, finding: Finding) -> bool:
        """A rule's own name outweighs its family's."""
        for name in finding.rule, finding.family.value:
            if name in self.ignore or name in self.select:
                return name not in self.ignore
        return not self.select

    def exit_status(self, targets: Sequence[TargetReport], findings: Sequence[Finding]) -> int:
        if any(finding.severity.rank <= self.fail_on.rank for finding in findings):
            return 1
        complete = self.allow_unchecked or all(target.status == "checked" for target in targets)
        return 0 if targets and complete else 2
