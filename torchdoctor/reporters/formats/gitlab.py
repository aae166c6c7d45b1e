"""GitLab's Code Quality report, which puts each finding on its line of a merge request."""

import json
from typing import Any, TextIO

from torchdoctor.records.common import Span
from torchdoctor.records.fault import Severity
from torchdoctor.records.plan import PlanReport
from torchdoctor.records.report import Report
from torchdoctor.reporters import hosted, wording
from torchdoctor.reporters.console import printable

_SEVERITIES = {Severity.ERROR: "critical", Severity.WARNING: "major", Severity.NOTE: "info"}


def write(report: Report, stream: TextIO) -> None:
    issues = [
        _issue(found.rule, "; ".join(wording.comment(found, report)), _SEVERITIES[found.severity], found.at)
        | {"fingerprint": found.fingerprint}
        for found in report.findings
    ]
    issues += [
        _issue("incomplete-check", wording.gap(target), "info" if target.gap_in_baseline else "minor", at)
        | {"fingerprint": hosted.gap_fingerprint(target)}
        for target, at in wording.gaps(report)
    ]
    print(json.dumps(issues, indent=2), file=stream)


def write_plans(plans: PlanReport, stream: TextIO) -> None:
    write(plans.report, stream)


def _issue(name: str, description: str, severity: str, at: Span) -> dict[str, Any]:
    at = hosted.place(at)
    return {
        "check_name": name,
        "description": printable(description),
        "severity": severity,
        "location": {"path": at.file, "lines": {"begin": at.line, "end": at.end_line}},
    }
