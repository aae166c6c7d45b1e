"""From evidence to a report: one finding for each cause, a status for each target, and the exit status."""

from collections.abc import Sequence

from torchdoctor.diagnosis import findings, judging, summary, suppressions
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.report import Finding, Report


def diagnose(command: str, gathered: Sequence[Evidence], policy: Policy) -> Report:
    """With `policy.update_baseline`, this also writes the baseline, and judges by the new one."""
    cases = []
    used: set[suppressions.Use] = set()
    for evidence in gathered:
        shown: list[Finding] = []
        suppressed: list[Finding] = []
        for finding in findings.of(evidence):
            used.update(uses := suppressions.uses_of(finding))
            if policy.selects(finding.rule):
                (suppressed if uses else shown).append(finding)
        cases.append(judging.Case(command, evidence, summary.of(evidence, shown), shown, suppressed))
    # A model that stopped early may be the one that needs a comment in a block that they share.
    unfinished = {case.target.file for case in cases if case.target.status != "checked"}
    for case in cases:
        idle = suppressions.idle(command, case.evidence, case.target.file not in unfinished, used)
        case.apply("unused-suppression", idle, policy)
    return judging.conclude(command, cases, policy)
