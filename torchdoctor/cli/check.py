"""`torchdoctor check`."""

import os
from dataclasses import replace
from typing import Annotated, Literal

import typer

from torchdoctor import config, diagnosis
from torchdoctor.cli import options, terminal, watching
from torchdoctor.config import values
from torchdoctor.diagnosis.baseline import NAME as BASELINE
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.common import UsageError
from torchdoctor.records.job import DEVICES, Options, Target
from torchdoctor.records.report import Report
from torchdoctor.supervisor import cache, checking, interrupts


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
    fix: options.Fix = False,
    diff: options.Diff = False,
    watch: Annotated[bool, typer.Option("--watch", help="Stay, and check again at each save.")] = False,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Check again even if nothing has changed.")] = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Build each model, probe it on cpu, cuda and mps, and report what is wrong.

    \b
    Examples:
      torchdoctor check model.py
      torchdoctor check model.py:Encoder --init "d_model=64" --input "f32[8,20,64]"
      torchdoctor check model.py --fix
      torchdoctor check model.py --watch
      torchdoctor check src --device cuda --gpu-memory 16GiB --format json
      torchdoctor check --max-growth 10% --format github --report html=report.html
    """
    destinations = terminal.Destinations(format, reports or (), quiet=quiet, verbose=verbose)
    options.check_spelling(init, inputs or ())
    mode = options.fixing(fix, diff)
    if watch and (mode or update_baseline):
        raise UsageError("--watch does not go with --fix, --diff or --update-baseline")

    def prepared() -> tuple[config.Settings, Policy, Options, list[Target]]:
        """Under `--watch`, the settings and a folder's files may have changed."""
        settings = config.load()
        policy = settings.policy(select, ignore, fail_on, allow_unchecked)
        policy = settings.with_baseline(policy, baseline, no_baseline, update_baseline, max_growth)
        card = options.card(*settings.budget(gpu, gpu_memory))
        devices = options.devices(device) if device is not None else settings.device or DEVICES
        chosen = Options(
            devices=devices,
            devices_chosen=device is not None or settings.device is not None,
            simulate=simulate,
            autocast=values.autocast(autocast, devices),
            steps=steps or settings.steps,
            steps_chosen=steps is not None or settings.steps != Options.steps,
            timeout=timeout or settings.timeout,
            jobs=jobs,
            init=init,
            inputs=tuple(inputs or ()),
            budget=card.memory if card else None,
            card=card,
            presets=settings.presets(),
            rules=policy.wanted_rules(),
        )
        return settings, policy, chosen, settings.expand(targets or ())

    def once() -> tuple[cache.Checked, Report]:
        settings, policy, chosen, asked = prepared()
        with interrupts.deferred():
            with destinations.progress(settings) as show:
                checked = cache.gather(asked, replace(chosen, notes_reads=watch or not no_cache), show, not no_cache)
            destinations.deliver(report := diagnosis.diagnose("check", checked.evidence, policy))
        return checked, report

    if watch:
        settings = config.load()
        folders = [os.path.join(os.path.abspath(each), "") for each in targets or ["."] if os.path.isdir(each)]
        files = settings.file or "pyproject.toml", baseline or settings.root / (settings.baseline or BASELINE)
        watching.watch(lambda: once()[0], [*folders, *map(os.path.abspath, files)])
    raise typer.Exit((_mended(mode, *prepared(), destinations) if mode else once()[1]).exit_status)


def _mended(
    mode: Literal["fix", "diff"],
    settings: config.Settings,
    policy: Policy,
    chosen: Options,
    asked: list[Target],
    destinations: terminal.Destinations,
) -> Report:
    from torchdoctor.cli import fixing  # a cached answer should not wait for it

    def gather_with(show: checking.Progress) -> fixing.Gather:
        return lambda drafts, files: checking.gather(
            [target for target in asked if files is None or target.file in files],
            replace(chosen, rules=None, drafts=drafts),
            show,
        )

    with interrupts.deferred():
        return fixing.carry_out(mode, "check", gather_with, policy, settings, destinations)
