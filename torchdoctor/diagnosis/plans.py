"""Plans as findings, so that the baseline and the CI formats serve `memplan` as they serve `check`."""

import os
from dataclasses import replace

from torchdoctor.diagnosis import judging, summary
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Severity
from torchdoctor.records.job import Options, Target
from torchdoctor.records.memory import Parameters
from torchdoctor.records.plan import Plan, PlanReport
from torchdoctor.records.report import Finding, Status, TargetReport, Verdict
from torchdoctor.records.units import format_size
from torchdoctor.source import reading
from torchdoctor.source.paths import is_library

MAX_REMEDIES = 3


def judge(planned: PlanReport, options: Options, policy: Policy) -> PlanReport:
    """The baseline gives the earlier peaks and nothing else: a plan that does not fit always fails."""
    plans = tuple(replace(plan, given=summary.attributed(plan.given, options)) for plan in planned.plans)
    cases = [_case(plan, options) for plan in replace(planned, plans=plans).deciding]
    report = judging.conclude("memplan", cases, replace(policy, select=frozenset(), fail_on=Severity.ERROR))
    status = 1 if report.findings else planned.exit_status
    return replace(planned, plans=plans, exit_status=status, report=replace(report, exit_status=status))


def _case(plan: Plan, options: Options) -> judging.Case:
    file = plan.file or os.path.abspath(plan.target)  # an expression has no file, and CI formats want a place
    memory, reasons = plan.memory, tuple(filter(None, (plan.reason, plan.unaccepted)))
    status: Status = "not_checked" if memory is None else "partial" if reasons else "checked"
    verdict = Verdict(plan.device, plan.device != "cpu", "passed" if status == "checked" else "incomplete", ())
    target = TargetReport(
        plan.target,
        file,
        status,
        reasons,
        plan.given,
        parameters=Parameters(plan.parameters or 0, plan.parameter_bytes or 0) if memory else None,
        peak_bytes=memory.allocated if memory else None,
        verdicts=(replace(verdict, outcome="failed", rules=("over-budget",)) if plan.fits is False else verdict,),
        at=plan.at,
        memory=memory,
        stand_ins=plan.stand_ins,
    )
    evidence = Evidence(Target(file, plan.target, at=plan.at), replace(options, devices=(plan.device,)), ())
    # Each scenario has a peak of its own.
    command = " ".join(filter(None, ("memplan", f"--device {plan.device}", plan.scenario.flags())))
    return judging.Case(command, evidence, target, [_misfit(plan, file)] if plan.fits is False else [], binding=True)


def _misfit(plan: Plan, file: str) -> Finding:
    assert plan.budget
    struck = plan.runs_out.operation.at if plan.runs_out else None
    at = reading.completed(struck if struck and not is_library(struck.file) else plan.at or Span(file, 1))
    remedies = plan.remedies[:MAX_REMEDIES]
    notes = [f"the largest batch that fits is {plan.max_batch:,}"] if plan.max_batch else []
    notes += [f"it would fit with {remedy.title}, in {format_size(remedy.needed)}" for remedy in remedies]
    return Finding(
        rule="over-budget",
        family=Family.MEMORY,
        severity=Severity.ERROR,
        message=f"`{plan.target}` does not fit in {plan.budget.name or format_size(plan.budget.memory)}",
        help="`torchdoctor memplan` shows where the memory goes, and what would make it fit",
        target=plan.target,
        devices=(plan.device,),
        at=at,
        label=f"short by {format_size(plan.short_by or 0)}",
        notes=tuple(notes),
        related=(),
        excerpt=reading.excerpt(at),
    )
