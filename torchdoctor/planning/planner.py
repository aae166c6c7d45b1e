"""From targets to plans: trace each model, judge its log against the budget, and look for what would fit."""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

from torchdoctor.planning import batches, cards, changes, judgement, remedies, replay, subjects, survey
from torchdoctor.records.allocations import AllocationLog, Assumption, Traced
from torchdoctor.records.evidence import Evidence, Observed
from torchdoctor.records.job import Job, Options, Script, Target
from torchdoctor.records.loop import RunSummary
from torchdoctor.records.plan import Plan, PlanReport
from torchdoctor.records.reasons import Gap, Reason
from torchdoctor.records.scenario import AS_WRITTEN, SCRIPT_STEPS, Card, Scenario
from torchdoctor.records.stand_ins import LARGER, Chosen, MadeUp, at_full_size, changed, made_up
from torchdoctor.source import reading
from torchdoctor.source.targets import expand
from torchdoctor.supervisor import stand_ins
from torchdoctor.supervisor.checking import Progress
from torchdoctor.supervisor.pool import Pool
from torchdoctor.supervisor.tracing import Outcome, Workers

LONGEST_PROMPT = 1 << 20
NEGLIGIBLE = 0.02  # of the peak
_FOLLOWS_A_GUESS = "the peak follows sizes that were guessed for the missing data, so there is no verdict"


def plan(
    targets: Sequence[str],
    options: Options,
    scenario: Scenario,
    progress: Progress,
    allow_unchecked: bool = False,
    expand: Callable[[Sequence[str]], list[Target]] = expand,
    surveyed: Sequence[str] = (),
) -> PlanReport:
    """`options` has one device, and its card is the budget, unless every card of some devices is `surveyed`."""
    with tempfile.TemporaryDirectory() as folder:
        expressions = {a: subjects.expression_target(a, folder) for a in targets if subjects.is_expression(a)}
        written = {target.file: expression for expression, target in expressions.items()}
        expanded = [] if targets else expand(())
        for argument in targets:
            if argument.startswith(subjects.HUB):
                expanded.append(subjects.config_target(argument))
            else:
                expanded += [expressions[argument]] if argument in expressions else expand([argument])
        with Pool() as pool:
            workers = Workers(pool, progress)
            models = workers.find(list(dict.fromkeys(expanded)), options)
            plans = [each for found in models for each in _plans(found, scenario, workers, surveyed)]
    plans = [subjects.as_expression(each, written[each.file]) if each.file in written else each for each in plans]
    return _report(plans, allow_unchecked, bool(surveyed))


def plan_script(
    target: Target,
    script: Script,
    options: Options,
    scenario: Scenario,
    progress: Progress,
    allow_unchecked: bool,
    surveyed: Sequence[str] = (),
) -> PlanReport:
    found = Outcome(Job("trace-script", target, options, options.devices[0], script=script))
    try:
        reading.parse(target.file)
    except reading.Unreadable as error:
        found.reason = Reason("unreadable", detail=str(error))
    with Pool() as pool:
        return _report(_plans(found, scenario, Workers(pool, progress), surveyed), allow_unchecked, bool(surveyed))


def _report(plans: Sequence[Plan], allow_unchecked: bool, is_survey: bool) -> PlanReport:
    report = PlanReport(tuple(plans), 0, is_survey=is_survey)
    return replace(report, exit_status=exit_status(report.deciding, allow_unchecked))


def with_trace(evidence: Evidence, script: Script, progress: Progress) -> Evidence:
    """For `run` with a budget: its own process must compute real values, so CUDA's kernels are traced in another."""
    options, run = evidence.options, evidence.first(RunSummary)
    card = options.card if options.card and options.card.name else None
    devices = [device for device in options.devices if device != "cpu" and (not card or device == card.device)]
    if not (options.budget and devices and run and run.steps) or script.ranks:
        return evidence
    card = card or cards.of_size(options.budget, devices[0])
    traced_as = replace(options, steps=min(options.steps, SCRIPT_STEPS), card=card)
    chosen = evidence.first(Chosen)
    guarded = replace(script, allow_writes=False, choices=at_full_size(chosen.choices) if chosen else None)
    with Pool() as pool:
        job, workers = (
            Job("trace-script", evidence.target, traced_as, devices[0], script=guarded),
            Workers(pool, progress),
        )
        (outcome,) = workers.trace(job, [AS_WRITTEN])
        seen: Traced | Gap | None = outcome.traced
        if _follows_a_guess(outcome, workers):
            seen = Gap("no-plan", detail=_FOLLOWS_A_GUESS)
        elif chosen and not seen:  # its own steps were on smaller batches
            seen = Gap("probe-failed", detail="the sizing of a step", cause=outcome.reason)
    added = (Observed(devices[0], seen),) if seen else ()
    observed = {"observed": evidence.observed + added, "on_own_data": evidence.on_own_data + added}
    return replace(evidence, options=replace(options, card=card), **observed) if added else evidence  # type: ignore[arg-type]


def _follows_a_guess(outcome: Outcome, workers: Workers) -> bool:
    """Most scripts resize or pad what they read. Then twice the guessed sizes give the same peak."""
    if outcome.traced is None or made_up(outcome.stand_ins) < MadeUp.SIZES:
        return False
    job = outcome.job
    script = replace(job.script, choices=changed(job.script.choices or (), ((LARGER, True),)))
    (larger,) = workers.trace(replace(job, script=script), [job.scenario], again=True)
    if larger.traced is None or larger.traced.stopped:
        return True
    peak, other = (replay.replay(traced.log, "cpu").peak_allocated for traced in (outcome.traced, larger.traced))
    return abs(other - peak) > NEGLIGIBLE * peak


def exit_status(plans: Sequence[Plan], allow_unchecked: bool) -> int:
    if any(plan.fits is False for plan in plans):
        return 1
    undecided = any(plan.memory is None or plan.unaccepted or (plan.budget and plan.fits is None) for plan in plans)
    return 2 if not plans or (undecided and not allow_unchecked) else 0


def _plans(found: Outcome, scenario: Scenario, workers: Workers, surveyed: Sequence[str]) -> list[Plan]:
    if not surveyed:
        plan, traced, job = _judged(found, scenario, workers)
        return [
            _explored(plan, traced, plan.budget, job, workers)
            if traced and plan.budget and plan.fits is not None
            else plan
        ]
    plans: list[Plan] = []
    for group in survey.kinds(surveyed):
        card = replace(group[0], memory=sys.maxsize)
        job = replace(
            found.job, device=card.device, options=replace(found.job.options, devices=(card.device,), card=card)
        )
        plan, traced, job = _judged(replace(found, job=job), scenario, workers, again=True)
        if traced is None:
            plans += (replace(plan, budget=each) for each in group)
            continue
        twice = [replace(scenario, batch=2 * traced.batch)] if traced.batch and plan.fits else []
        doubled = next((outcome.traced for outcome in workers.trace(job, twice, again=True)), None)
        plans += survey.plans_for(group, plan, traced, doubled)
    return survey.in_order(plans)


def _judged(
    found: Outcome, scenario: Scenario, workers: Workers, again: bool = False
) -> tuple[Plan, Traced | None, Job]:
    """With the trace, and the job that makes others like it."""
    job, target, card = found.job, found.job.target, found.job.options.card
    name, file = target.name or os.path.basename(target.file), None if target.is_config else target.file
    plan = Plan(name, file, job.device, target.at, scenario, card, given=tuple(found.given))
    outcome = found if found.reason else workers.trace(job, [scenario], again)[0]
    if outcome.missed:
        outcome = workers.trace_on_stand_ins(outcome, outcome.missed)
        job, unaccepted = replace(job, script=outcome.job.script), stand_ins.unaccepted(outcome.stand_ins, job.script)
        plan = replace(plan, unaccepted=next(iter(unaccepted), None))
    plan = replace(plan, stand_ins=outcome.stand_ins)
    if outcome.traced is None:
        return replace(plan, reason=outcome.reason or Reason("unfinished", detail="the trace")), None, job
    plan = judgement.of(plan, outcome.traced)
    if job.task == "trace-script" and _follows_a_guess(outcome, workers):
        assumptions = (Assumption(_FOLLOWS_A_GUESS, "low"), *plan.assumptions)
        plan = replace(plan, fits=None, short_by=None, runs_out=None, cards=(), time=None)
        plan = replace(plan, assumptions=assumptions, confidence="low")
    return plan, outcome.traced, job


def _explored(plan: Plan, traced: Traced, card: Card, job: Job, workers: Workers) -> Plan:
    """Add the largest batch and context, and what would make it fit."""
    gaps: list[Reason] = []

    def trace(scenarios: Sequence[Scenario]) -> list[Traced | None]:
        outcomes = workers.trace(job, scenarios, again=True)
        gaps.extend(o.reason for o in outcomes if o.reason and o.reason.code in ("timeout", "interrupted"))
        return [o.traced if o.traced and not judgement.unknown_part(o.traced) else None for o in outcomes]

    def largest(setting: str, now: int, limit: int) -> int | None:
        def trace_at(size: int) -> AllocationLog | None:
            (other,) = trace([replace(plan.scenario, **{setting: size})])  # type: ignore[arg-type]
            return other.log if other else None

        return batches.largest(now, traced.log, card, trace_at, limit)

    if traced.batch and not plan.reason:
        plan = replace(plan, max_batch=largest("batch", traced.batch, traced.most_samples or batches.LIMIT))
    if traced.length and (new := plan.scenario.generate) and not plan.reason:
        limit = max(traced.most_positions - new, 1) if traced.most_positions else LONGEST_PROMPT
        prompt = largest("seq_len", traced.length, limit)
        plan = replace(plan, max_context=prompt and min(prompt, limit) + new)
    if not plan.fits and not plan.reason:
        situation = changes.Situation(plan, traced, card, job.task == "trace-script")
        found, tried = remedies.search(situation, trace)
        plan = replace(plan, remedies=found, tried=tried)
    cut_short = (Assumption("the search for what fits was cut short", cause=gap) for gap in gaps[:1])
    return replace(plan, assumptions=(*plan.assumptions, *cut_short))
