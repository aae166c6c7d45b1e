"""What a search leaves for `--diff` and `--fix` to report."""

from dataclasses import replace

from torchdoctor import diagnosis
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.fixes.search import Search, Step
from torchdoctor.fixes.verdict import State
from torchdoctor.records.fixes import Fix
from torchdoctor.records.report import Finding, Report
from torchdoctor.source import reading


def as_found(search: Search, policy: Policy) -> Report:
    """Of the files as they are. Faults that only a mend brought to light are added, so that no edit is missing."""
    report, mended = _report(search, search.first, policy), _mended(search)
    fixes = {(finding.rule, finding.at): finding.fix for finding in mended}
    findings = [replace(finding, fix=fixes.pop((finding.rule, finding.at), finding.fix)) for finding in report.findings]
    hidden = (finding for finding in mended if (finding.rule, finding.at) in fixes)
    return replace(report, findings=(*findings, *hidden), fixing="diff")


def as_left(search: Search, policy: Policy) -> Report:
    mended = _mended(search)
    return replace(_report(search, search.state, policy), fixed=tuple(mended), fixing="fix")


def _report(search: Search, state: State, policy: Policy) -> Report:
    search.enter(state)
    report = diagnosis.diagnose(state.report.command, state.evidence, policy)
    return replace(report, findings=tuple(replace(f, fix=search.refusals.get(state.key(f))) for f in report.findings))


def _mended(search: Search) -> list[Finding]:
    search.enter(search.first)
    return [replace(_at_first(step, search.first), fix=_fix(step, search.state)) for step in search.steps]


def _at_first(step: Step, first: State) -> Finding:
    finding, draft = step.finding, step.before.draft
    at = draft.at_first(finding.at)
    same = [known for known in first.findings if first.key(known) == step.before.key(finding)]
    if same:
        return min(same, key=lambda known: abs(known.at.column - at.column))
    related = tuple(replace(other, at=other.at and draft.at_first(other.at)) for other in finding.related)
    notes = (*finding.notes, "seen only once another fault was mended")
    return replace(finding, at=at, excerpt=reading.excerpt(at), related=related, notes=notes)


def _fix(step: Step, last: State) -> Fix:
    proof = "diagnosed again, the finding is gone"
    proof += f" and the {' and '.join(step.compared)} are the same" if step.compared else ""
    patch = step.after.draft.changes_since(step.before.draft)
    return Fix(True, step.mend.message, last.draft.edits_of(step.after.draft.steps), proof, step.mend.caution, patch)
