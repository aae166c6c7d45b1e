"""`torchdoctor check`."""

from typing import Annotated

import typer

from torchdoctor import config, diagnosis
from torchdoctor.cli import options, terminal
from torchdoctor.config import values
from torchdoctor.records.job import DEVICES, Options
from torchdoctor.supervisor import checking, interrupts


def check(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...", help="model.py, model.py:Name, package.module:Name, a notebook or a folder."
        ),
    ] = None,
    init: options.Init = None,
    inputs: options.Input = None,
    device: options.Device = None,
    simulate: options.Simulate = False,
    autocast: Annotated[
        str | None, typer.Option(metavar="float16|bfloat16", help="Count what fails under this autocast.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, max=options.MAX_STEPS, metavar="N", help="Training iterations: 5 unless set.")
    ] = None,
    timeout: options.Timeout = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=256, metavar="N", help="Workers at once: one for each core unless set.")
    ] = None,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    format: options.Format = "text",
    reports: options.Reports = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    fail_on: options.FailOn = None,
    allow_unchecked: options.AllowUnchecked = None,
    baseline: options.Baseline = None,
    no_baseline: options.NoBaseline = False,
    update_baseline: options.UpdateBaseline = False,
    max_growth: options.MaxGrowth = None,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Build each model, probe it on cpu, cuda and mps, and report what is wrong.

    \b
    Examples:
      torchdoctor check model.py
      torchdoctor check model.py:Encoder --init "d_model=64" --input "f32[8,20,64]"
      torchdoctor check src --device cuda --gpu-memory 16GiB --format json
      torchdoctor check --max-growth 10% --format github --report html=report.html
    """
    destinations = terminal.Destinations(format, reports or (), quiet=quiet, verbose=verbose)
    settings = config.load()
    policy = settings.policy(select, ignore, fail_on, allow_unchecked)
    policy = settings.with_baseline(policy, baseline, no_baseline, update_baseline, max_growth)
    options.check_spelling(init, inputs or ())
    card = options.card(*settings.budget(gpu, gpu_memory))
    chosen = Options(
        devices=options.devices(device) if device is not None else settings.device or DEVICES,
        devices_chosen=device is not None or settings.device is not None,
        simulate=simulate,
        autocast=autocast,
        steps=steps or settings.steps,
        timeout=timeout or settings.timeout,
        jobs=jobs,
        init=init,
        inputs=tuple(inputs or ()),
        budget=card.memory if card else None,
        card=card,
        presets=settings.presets(),
        rules=policy.wanted_rules(),
    )
    values.check_autocast(autocast, chosen.devices)
    with interrupts.deferred():
        with destinations.progress(settings) as show:
            evidence = checking.gather(settings.expand(targets or ()), chosen, show)
        report = diagnosis.diagnose("check", evidence, policy)
        destinations.deliver(report)
    raise typer.Exit(report.exit_status)
