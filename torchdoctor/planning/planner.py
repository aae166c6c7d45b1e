"""From targets to plans: trace each model, replay its log, and judge it against the budget."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import psutil

from torchdoctor.planning import attribution, cards, replay
from torchdoctor.records.allocations import Traced
from torchdoctor.records.job import Options, Target
from torchdoctor.records.plan import Host, Plan, PlanReport
from torchdoctor.records.scenario import Card, Scenario
from torchdoctor.source.targets import expand
from torchdoctor.supervisor.checking import Progress
from torchdoctor.supervisor.pool import Pool
from torchdoctor.supervisor.tracing import Outcome, Workers


def plan(
    targets: Sequence[str],
    options: Options,
    scenario: Scenario,
    progress: Progress,
    allow_unchecked: bool = False,
    expand: Callable[[Sequence[str]], list[Target]] = expand,
) -> PlanReport:
    """`options.devices` names one device, and `options.card` is the budget."""
    with Pool() as pool:
        workers = Workers(pool, progress)
        plans = tuple(_plan(found, scenario, workers) for found in workers.find(expand(targets), options))
    return PlanReport(plans, exit_status(plans, allow_unchecked))


def exit_status(plans: Sequence[Plan], allow_unchecked: bool) -> int:
    if any(plan.fits is False for plan in plans):
        return 1
    undecided = any(plan.memory is None or plan.reason or (plan.budget and plan.fits is None) for plan in plans)
    return 2 if not plans or (undecided and not allow_unchecked) else 0


def _plan(found: Outcome, scenario: Scenario, workers: Workers) -> Plan:
    job, target = found.job, found.job.target
    name = target.name or os.path.basename(target.file)
    plan = Plan(name, target.file, job.device, target.at, scenario, job.options.card, given=tuple(found.given))
    if found.reason:
        return replace(plan, reason=found.reason)
    (outcome,) = workers.trace(job, [scenario])
    if outcome.traced is None:
        return replace(plan, reason=outcome.reason or "the trace did not finish")
    return _judged(plan, outcome.traced, job.options.card)


def _judged(plan: Plan, traced: Traced, card: Card | None) -> Plan:
    log, context = traced.log, card.context if card else cards.usual_context(traced.device)
    bounded = replay.replay_on(log, card) if card else None
    played = bounded if bounded and bounded.refused is None else replay.replay(log, traced.device)
    unknown = next((assumption.text for assumption in traced.assumptions if assumption.open_ended), None)
    plan = replace(
        plan,
        memory=attribution.memory_of(log, played, context),
        reason=unknown,
        inputs=traced.inputs,
        batch=traced.batch,
        parameters=traced.parameters,
        parameter_bytes=traced.parameter_bytes,
        host=Host(traced.host_bytes, psutil.virtual_memory().total),
        assumptions=traced.assumptions,
    )
    if card and bounded and bounded.refused is not None:
        runs_out = attribution.request_at(log, bounded.refused)
        return replace(plan, fits=False, short_by=replay.shortfall(log, card, played), runs_out=runs_out)
    return replace(plan, fits=True if card and not unknown else None)
