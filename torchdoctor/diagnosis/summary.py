"""What is said of every target, healthy or not: its status, its sizes, and a verdict for each device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchdoctor import rules
from torchdoctor.planning import judgement
from torchdoctor.records.batch import NoSpread, Spread
from torchdoctor.records.crash import Died, Raised
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Severity
from torchdoctor.records.job import Options
from torchdoctor.records.loop import RunSummary
from torchdoctor.records.memory import Iterations, Parameters, Repeats, StepPeak
from torchdoctor.records.progress import Finished, Given, OnDevice, Remark, Resolved
from torchdoctor.records.proofs import QUALITIES, Proved
from torchdoctor.records.reasons import Gap, Reason
from torchdoctor.records.report import Finding, Status, TargetReport, Verdict
from torchdoctor.records.stand_ins import StandIn, latest, made_up
from torchdoctor.records.structure import ModuleTree
from torchdoctor.rules import replica_drift


def of(evidence: Evidence, findings: Sequence[Finding]) -> TargetReport:
    reasons = list(dict.fromkeys(_reasons(evidence))) or list(evidence.of(Gap))
    plan, peak = judgement.of_evidence(evidence), evidence.first(StepPeak)
    memory = plan.memory if plan else None
    return TargetReport(
        name=evidence.name,
        file=evidence.target.file,
        status=_status(evidence, reasons),
        reasons=tuple(reasons),
        given=attributed(tuple(dict.fromkeys(evidence.of(Given))), evidence.options),
        parameters=evidence.first(Parameters),
        peak_bytes=memory.allocated if memory else peak.size if peak else None,
        memory=memory,
        iterations=_iterations(evidence),
        repeats=evidence.first(Repeats),
        verdicts=tuple(_verdicts(evidence, findings)),
        spread=evidence.first(Spread) or evidence.first(NoSpread),
        run=evidence.first(RunSummary),
        remarks=tuple(dict.fromkeys((*evidence.of(Remark), *_unjudged(evidence)))),
        stand_ins=latest(evidence.of(StandIn)),
        at=evidence.target.at,
        tree=evidence.first(ModuleTree),
        proved=tuple(_proved(evidence, findings)),
    )


def attributed(givens: tuple[Given, ...], options: Options) -> tuple[Given, ...]:
    """A worker takes a preset for a flag."""
    flagged = {"init": options.init is not None, "input": bool(options.inputs), "variables": True}
    return tuple(replace(g, source="settings") if g.source == "flag" and not flagged[g.what] else g for g in givens)


def _proved(evidence: Evidence, findings: Sequence[Finding]) -> Iterator[Proved]:
    """One experiment's success does not count beside another's finding, nor where its rule could not have spoken."""
    found, level = {finding.rule for finding in findings}, made_up(evidence.of(StandIn))
    proofs = [*evidence.of(Proved), *[Proved("replicas-agree")] * replica_drift.agree(evidence)]  # no one rank can tell
    for name, quality in QUALITIES.items():
        bases = (rules.named(rule).rests_on for rule in quality.rules)
        if found.isdisjoint(quality.rules) and not any(basis and basis <= level for basis in bases):
            yield from dict.fromkeys(proof for proof in proofs if proof.quality == name)


def _unjudged(evidence: Evidence) -> Iterator[Remark]:
    if level := made_up(evidence.of(StandIn)):
        what = ("values", "values or sizes", "values, sizes or axes")[level - 1]
        names = (rule.name for rule in rules.every() if rule.rests_on and rule.rests_on <= level)
        yield Remark(f"made-up {what} prove nothing, so these were not judged: {', '.join(names)}")


def _reasons(evidence: Evidence) -> Iterator[Reason]:
    yield from (Reason("raised", raised.type, raised.during) for raised in evidence.of(Raised))
    yield from (died.reason for died in evidence.of(Died))
    yield from (gap for gap in evidence.of(Gap) if not gap.minor)
    if (resolved := evidence.first(Resolved)) and not evidence.first(Gap):
        for device in (device for task, device in resolved.jobs if task == "train"):
            seen = evidence.on(device)
            if not seen.first(Finished) and not seen.first(Died):
                yield Reason("unfinished", detail=f"the probes on {device}")


def _status(evidence: Evidence, reasons: list[Reason]) -> Status:
    if not reasons:
        return "checked"
    ran = evidence.first(Resolved) or evidence.first(Raised) or evidence.first(Parameters)
    return "partial" if ran and not any(gap.total for gap in evidence.of(Gap)) else "not_checked"


def _iterations(evidence: Evidence) -> Iterations | None:
    """Those of the first device that was asked for, whichever finished first."""
    return next(filter(None, (evidence.on(device).first(Iterations) for device in evidence.options.devices)), None)


def _verdicts(evidence: Evidence, findings: Sequence[Finding]) -> Iterator[Verdict]:
    for device in evidence.options.devices:
        seen = evidence.on(device)
        if not (started := seen.first(OnDevice)):
            continue
        # What the device would refuse is a failure there, even when it is only a note to this user.
        failed = [f.rule for f in findings if device in f.devices and (_is_loud(f) or f.family is Family.DEVICE)]
        complete = seen.first(Finished) and not (seen.first(Gap) or seen.first(Raised) or seen.first(Died))
        outcome = "failed" if failed else "passed" if complete else "incomplete"
        yield Verdict(device, started.simulated, outcome, tuple(dict.fromkeys(failed)))  # type: ignore[arg-type]


def _is_loud(finding: Finding) -> bool:
    return finding.severity is not Severity.NOTE
