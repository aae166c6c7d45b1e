"""`torchdoctor check`."""

from typing import Annotated

import typer

from torchdoctor import diagnosis
from torchdoctor.cli import options, terminal
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.job import DEVICES, Options
from torchdoctor.source.targets import expand
from torchdoctor.supervisor import checking


def check(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET]...", help="model.py, model.py:Name, package.module:Name, or a folder."),
    ] = None,
    init: options.Init = None,
    inputs: options.Input = None,
    device: options.Device = None,
    simulate: options.Simulate = False,
    steps: options.Steps = Options.steps,
    timeout: options.Timeout = Options.timeout,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    format: options.Format = "text",
    reports: options.Reports = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    fail_on: options.FailOn = "warning",
    allow_unchecked: options.AllowUnchecked = False,
) -> None:
    """Build each model, probe it on cpu, cuda and mps, and report what is wrong.

    \b
    Examples:
      torchdoctor check model.py
      torchdoctor check model.py:Encoder --init "d_model=64" --input "f32[8,20,64]"
      torchdoctor check src --device cuda --gpu-memory 16GiB --format json
    """
    destinations = terminal.Destinations(format, reports or ())
    policy = Policy.parse(options.words(select), options.words(ignore), fail_on, allow_unchecked)
    options.check_spelling(init, inputs or ())
    chosen = Options(
        devices=options.devices(device) if device is not None else DEVICES,
        devices_chosen=device is not None,
        simulate=simulate,
        steps=steps,
        timeout=timeout,
        init=init,
        inputs=tuple(inputs or ()),
        budget=options.budget(gpu, gpu_memory),
    )
    with terminal.progress() as show:
        evidence = checking.gather(expand(targets or ()), chosen, show)
    report = diagnosis.diagnose("check", evidence, policy)
    destinations.deliver(report)
    raise typer.Exit(report.exit_status)
