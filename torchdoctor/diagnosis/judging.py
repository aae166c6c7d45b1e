"""Hold each target's findings and memory against the baseline, and bring them together in one report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from torchdoctor.diagnosis import baseline, findings, suppressions
from torchdoctor.diagnosis.baseline import Baseline, Entry
from torchdoctor.diagnosis.identity import Cause, Identity, cause_of, identify
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.baseline import Comparison, Footprint
from torchdoctor.records.common import Observation
from torchdoctor.records.evidence import Evidence, Observed
from torchdoctor.records.fault import Severity
from torchdoctor.records.progress import Remark
from torchdoctor.records.report import Finding, Hidden, Report, TargetReport
from torchdoctor.records.stand_ins import made_up
from torchdoctor.supervisor import interrupts


@dataclass
class Case:
    """One target on its way to the report."""

    command: str
    evidence: Evidence
    target: TargetReport
    findings: list[Finding]
    suppressed: list[Finding] = field(default_factory=list)
    binding: bool = False  # no baseline accepts its findings or its gap

    @property
    def key(self) -> baseline.Key:
        return baseline.key_of(self.target.file, self.target.name, self.command)

    def apply(self, rule: str, observations: Iterable[Observation], policy: Policy) -> bool:
        """Run one of the rules that read the baseline or the comments. True if it found something."""
        before = len(self.findings)
        if policy.selects(rule) and (added := tuple(Observed(None, observation) for observation in observations)):
            # Which devices the code names has no bearing on these.
            seen = Evidence(self.evidence.target, replace(self.evidence.options, devices_chosen=True), added)
            for finding in findings.of(seen, only=rule):
                (self.suppressed if suppressions.uses_of(finding) else self.findings).append(finding)
        return len(self.findings) > before


def conclude(command: str, cases: Sequence[Case], policy: Policy) -> Report:
    known, updating = policy.baseline, policy.update_baseline and bool(cases) and not interrupts.requested.is_set()
    if known and updating:
        known = _record(cases, known, policy)
        known.save()
    if known:
        for case in cases:
            _compare(case, known.entries.get(case.key, Entry()), policy)
    identities = identify(finding for case in cases for finding in case.findings)
    accepted = known.accepted() if known and not any(case.binding for case in cases) else set()
    new: list[Finding] = []
    old: list[Finding] = []
    for finding in _distinct(finding for case in cases for finding in case.findings):
        identity = identities[cause_of(finding)]
        is_old = baseline.comparable(identity) in accepted
        (old if is_old else new).append(replace(finding, fingerprint=identity.fingerprint()))
    hidden = Hidden(
        suppressed=tuple(_distinct(finding for case in cases for finding in case.suppressed)),
        baselined=tuple(old),
        fixed=_count_fixed(cases, known, identities, policy) if known else 0,
        baseline=str(known.path) if known else None,
        updated=updating,
    )
    targets = tuple(case.target for case in cases)
    return Report(command, targets, tuple(new), policy.exit_status(targets, new), hidden, policy.fail_on)


def _footprint(target: TargetReport) -> Footprint | None:
    given = tuple(value for given in target.given for value in given.values if given.what == "input")
    if target.run:  # as watched, since a script is traced only when there is a budget
        return Footprint(target.run.peak, (), given) if target.run.peak and not made_up(target.stand_ins) else None
    if not (memory := target.memory):
        return None
    return Footprint(memory.tensors, tuple((share.path, share.size) for share in memory.tensor_modules), given)


def _compare(case: Case, entry: Entry, policy: Policy) -> None:
    target = case.target = replace(case.target, gap_in_baseline=entry.accepts(case.target.reasons))
    before, now = entry.footprint, _footprint(target)
    if before and now:
        shares = target.memory.tensor_modules if target.memory else ()
        built = tuple((share.path, share.built) for share in shares if share.built)
        seen = [] if policy.max_growth is None else [Comparison(before, now, policy.max_growth, built, not target.run)]
        growth = (now.peak - before.peak) / max(before.peak, 1)
        case.target = replace(target, growth=growth, outgrown=case.apply("memory-growth", seen, policy))
    elif policy.max_growth is not None:
        why = "the baseline has no peak for it (--update-baseline records one)" if now else "its peak is unknown"
        case.target = replace(target, remarks=(*target.remarks, Remark(f"its growth was not checked: {why}")))


def _record(cases: Sequence[Case], known: Baseline, policy: Policy) -> Baseline:
    """Notes are left out, so that one which turns into a warning counts as new."""
    identities = identify(finding for case in cases for finding in case.findings)
    entries = {}
    for case in cases:
        loud = tuple(identities[cause_of(found)] for found in case.findings if found.severity is not Severity.NOTE)
        footprint = _footprint(case.target) or known.entries.get(case.key, Entry()).footprint
        gaps = baseline.gap_keys(case.target.reasons)
        entries[case.key] = Entry(footprint=footprint) if case.binding else Entry(loud, gaps, footprint)
    return known.updated(entries, policy.selects)


def _count_fixed(cases: Sequence[Case], known: Baseline, identities: dict[Cause, Identity], policy: Policy) -> int:
    entries = (known.entries.get(case.key, Entry()) for case in cases if case.target.status == "checked")
    sought = {baseline.comparable(found) for entry in entries for found in entry.findings if policy.selects(found.rule)}
    return len(sought - set(map(baseline.comparable, identities.values())))


def _distinct(found: Iterable[Finding]) -> list[Finding]:
    """The gravest for each cause, and the gravest first."""
    causes: dict[Cause, Finding] = {}
    for finding in sorted(found, key=lambda finding: (finding.severity.rank, finding.at)):
        causes.setdefault(cause_of(finding), finding)
    return list(causes.values())
