"""`torchdoctor memplan`."""

from dataclasses import replace
from typing import Annotated

import typer
from typer import Option

from torchdoctor import config
from torchdoctor.cli import options, terminal
from torchdoctor.diagnosis import plans
from torchdoctor.planning import cards, planner
from torchdoctor.records.job import Options
from torchdoctor.records.scenario import Scenario
from torchdoctor.records.units import parse_size


def memplan(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET]...", help="model.py, model.py:Name, package.module:Name, or a folder."),
    ] = None,
    init: options.Init = None,
    inputs: options.Input = None,
    batch: Annotated[int | None, Option(min=1, metavar="N", help="Resize the inputs' batch axis.")] = None,
    device: Annotated[str, Option(metavar="NAME", help="cuda, mps or cpu.")] = "cuda",
    steps: options.Steps = 2,
    timeout: options.Timeout = None,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    format: options.Format = "text",
    reports: options.Reports = None,
    allow_unchecked: options.AllowUnchecked = None,
    baseline: options.Baseline = None,
    no_baseline: options.NoBaseline = False,
    update_baseline: options.UpdateBaseline = False,
    max_growth: options.MaxGrowth = None,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Predict the memory that training needs, without allocating it."""
    destinations = terminal.Destinations(format, reports or (), "write_plans", quiet, verbose)
    settings = config.load()
    policy = settings.policy(allow_unchecked=allow_unchecked)
    policy = settings.with_baseline(policy, baseline, no_baseline, update_baseline, max_growth)
    gpu, gpu_memory = settings.budget(gpu, gpu_memory)
    timeout = timeout or settings.timeout
    options.check_spelling(init, inputs or ())
    card = cards.card_for(gpu, parse_size(gpu_memory) if gpu_memory else None, device)
    chosen = Options(options.devices(device), True, True, steps, timeout, init, tuple(inputs or ()), card=card)
    chosen = replace(chosen, presets=settings.presets())
    with destinations.progress(settings) as show:
        report = planner.plan(targets or (), chosen, Scenario(batch), show, policy.allow_unchecked, settings.expand)
    report = plans.judge(report, chosen, policy)
    destinations.deliver(report)
    raise typer.Exit(report.exit_status)
