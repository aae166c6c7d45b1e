"""Which findings the user wants, and what makes the command fail."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torchdoctor import rules
from torchdoctor.diagnosis.baseline import Baseline
from torchdoctor.records.common import UsageError, unknown_name
from torchdoctor.records.fault import Family, Severity
from torchdoctor.records.report import Finding, TargetReport


@functools.cache
def known_names() -> dict[str, str]:
    """Every family and rule, with its family."""
    return {family.value: family.value for family in Family} | {rule.name: rule.family.value for rule in rules.every()}


def check_names(names: Sequence[str]) -> None:
    for name in names:
        if name not in known_names():
            raise unknown_name("rule or family", name, known_names(), "`torchdoctor explain` lists them")


@dataclass(frozen=True)
class Policy:
    select: frozenset[str] = frozenset()
    ignore: frozenset[str] = frozenset()
    fail_on: Severity = Severity.WARNING
    allow_unchecked: bool = False
    baseline: Baseline | None = None
    update_baseline: bool = False
    max_growth: float | None = None

    @classmethod
    def parse(cls, select: Sequence[str], ignore: Sequence[str], fail_on: str, allow_unchecked: bool) -> "Policy":
        check_names([*select, *ignore])
        if fail_on not in ("error", "warning"):
            raise UsageError(f"cannot read `--fail-on {fail_on}`: write error or warning")
        return cls(frozenset(select), frozenset(ignore), Severity(fail_on), allow_unchecked)

    def selects(self, rule: str) -> bool:
        """A rule's own name outweighs its family's. Asking for `--max-growth` selects its rule."""
        if rule == "memory-growth":
            return rule not in self.ignore
        for name in rule, known_names().get(rule):
            if name in self.ignore or name in self.select:
                return name not in self.ignore
        return not self.select

    def wanted_rules(self) -> frozenset[str] | None:
        """For the probes. None for all, which it takes to tell that a suppression is unused."""
        if not (self.select or self.ignore) or self.select & {"suppression", "unused-suppression"}:
            return None
        wanted = frozenset(filter(self.selects, rules.names()))
        return wanted if self.baseline or "memory-growth" in self.select else wanted - {"memory-growth"}

    def fails_on(self, finding: Finding) -> bool:
        return finding.severity.rank <= self.fail_on.rank

    def exit_status(self, targets: Sequence[TargetReport], findings: Sequence[Finding]) -> int:
        if any(map(self.fails_on, findings)):
            return 1
        complete = all(target.status == "checked" or target.gap_in_baseline for target in targets)
        return 0 if targets and (complete or self.allow_unchecked) else 2
