"""From evidence to a report: one finding for each cause, a status for each target, and the exit status."""

from collections.abc import Sequence

from torchdoctor.diagnosis import findings, summary
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.report import Finding, Report


def diagnose(command: str, gathered: Sequence[Evidence], policy: Policy) -> Report:
    targets = []
    causes: dict[object, Finding] = {}
    for evidence in gathered:
        found = [finding for finding in findings.of(evidence) if policy.selects(finding)]
        targets.append(summary.of(evidence, found))
        for finding in found:  # several models may share one faulty block
            causes.setdefault((finding.rule, finding.at), finding)
    ordered = sorted(causes.values(), key=lambda finding: (finding.severity.rank, finding.at))
    return Report(command, tuple(targets), tuple(ordered), policy.exit_status(targets, ordered))
