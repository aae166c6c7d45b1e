"""`torchdoctor memplan`."""

from typing import Annotated

import typer
from typer import Option

from torchdoctor.cli import options, terminal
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
    timeout: options.Timeout = Options.timeout,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    format: options.Format = "text",
    reports: options.Reports = None,
    allow_unchecked: options.AllowUnchecked = False,
) -> None:
    """Predict the memory that training needs, without allocating it."""
    destinations = terminal.Destinations(format, reports or (), "write_plans")
    options.check_spelling(init, inputs or ())
    card = cards.card_for(gpu, parse_size(gpu_memory) if gpu_memory else None, device)
    chosen = Options(options.devices(device), True, True, steps, timeout, init, tuple(inputs or ()), card=card)
    with terminal.progress() as show:
        report = planner.plan(targets or (), chosen, Scenario(batch), show, allow_unchecked)
    destinations.deliver(report)
    raise typer.Exit(report.exit_status)
