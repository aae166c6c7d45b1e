"""What every format says of a plan's time, its remedies and its cards, in the same words."""

import itertools
from collections.abc import Iterator

from torchdoctor.records.plan import Plan, PlanReport, Remedy
from torchdoctor.records.units import format_seconds, format_size, roughly

CARD_HEADINGS = ("Card", "Memory", "Fits", "Needs", "Largest batch", "Step", "Bound by")
_BOUNDS = {"compute": "arithmetic", "memory": "memory bandwidth", "launches": "kernel launches"}


def time(plan: Plan) -> str | None:
    if (spent := plan.time) is None:
        return None
    new = plan.scenario.generate
    said = [f"about {format_seconds(spent.seconds)} " + (f"for the prompt and {new:,} new tokens" if new else "a step")]
    if spent.tokens_per_second:
        said.append(f"{roughly(spent.tokens_per_second)} {'new ' * bool(new)}tokens a second")
    elif spent.samples_per_second:
        said.append(f"{roughly(spent.samples_per_second)} samples a second")
    if spent.epoch_seconds:
        said.append(f"{format_seconds(spent.epoch_seconds)} an epoch")
    return f"{', '.join(said)}; bound by {_BOUNDS[spent.bound]} (an estimate)"


def context(plan: Plan) -> str | None:
    if plan.max_context is None:
        return None
    return f"{plan.max_context:,} tokens, with the new ones, at this batch" if plan.max_context else "none fits"


def host(plan: Plan) -> str | None:
    """Only where it is the point, or the obstacle."""
    if not plan.host or not (plan.scenario.offload or plan.host.needed > plan.host.available):
        return None
    return f"needs {format_size(plan.host.needed)}, and this machine has {format_size(plan.host.available)}"


def trade(remedy: Remedy) -> str:
    cost = "time not estimated" if remedy.time_ratio is None else f"{remedy.time_ratio - 1:+.0%} time for a sample"
    return f"saves {format_size(remedy.saves)}, {cost}" + ", by formula" * remedy.by_formula


def surveys(report: PlanReport) -> Iterator[tuple[Plan, list[tuple[str, ...]]]]:
    """For each target: the plan that decides, and a row for each card."""
    targets = itertools.groupby(report.plans, lambda plan: (plan.file, plan.target))
    for deciding, (_, plans) in zip(report.deciding, targets, strict=True):
        yield deciding, [_card_row(plan) for plan in plans]


def _card_row(plan: Plan) -> tuple[str, ...]:
    assert plan.budget
    spent = plan.time if plan.fits else None
    return (
        plan.budget.name or "",
        format_size(plan.budget.memory),
        {True: "yes", False: "no", None: "unknown"}[plan.fits],
        format_size(plan.memory.needed) if plan.memory else "",
        "" if plan.max_batch is None else f"{plan.max_batch:,}",
        format_seconds(spent.seconds) if spent else "",
        _BOUNDS[spent.bound] if spent else "",
    )
