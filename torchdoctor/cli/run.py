"""`torchdoctor run`."""

import contextlib
import os
import sys
from dataclasses import replace
from typing import Annotated

import typer

from torchdoctor import config, diagnosis
from torchdoctor.cli import fixing, options, terminal
from torchdoctor.planning import planner
from torchdoctor.records.common import UsageError
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.job import Options, Script, Target
from torchdoctor.source import scripts
from torchdoctor.supervisor import interrupts, running

STEPS = 100


def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="SCRIPT [-- ARGS]", help="The training script, and after `--` its own arguments."),
    ] = None,
    module: Annotated[
        str | None, typer.Option("--module", "-m", metavar="NAME", help="Run a module, as `python -m` does.")
    ] = None,
    device: options.Device = None,
    simulate: options.Simulate = False,
    steps: Annotated[
        int | None,
        typer.Option(min=1, max=options.MAX_STEPS, metavar="N", help="At most this many: 100, or 20 on stand-ins."),
    ] = None,
    timeout: options.Timeout = None,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    allow_writes: Annotated[bool, typer.Option("--allow-writes", help="Let the script change files.")] = False,
    allow_network: Annotated[bool, typer.Option("--allow-network", help="Let the script open connections.")] = False,
    stand_in: options.StandIn = None,
    ranks: Annotated[
        int | None,
        typer.Option("--nproc-per-node", min=1, max=64, metavar="N", help="Start N ranks, as torchrun does."),
    ] = None,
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
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Watch a script's own training loop for a few steps, and report what is wrong.

    \b
    Examples:
      torchdoctor run train.py
      torchdoctor run train.py --steps 20 --gpu-memory 16GiB -- --lr 3e-4
      torchdoctor run train.py --diff
      torchdoctor run --nproc-per-node 2 -m project.train
    """
    destinations = terminal.Destinations(format, reports or (), quiet=quiet, verbose=verbose)
    settings = config.load()
    policy = settings.policy(select, ignore, fail_on, allow_unchecked)
    policy = settings.with_baseline(policy, baseline, no_baseline, update_baseline, max_growth)
    target, arguments = scripts.locate(words or (), module)
    named = scripts.accelerators(target, arguments)
    card = options.card(*settings.budget(gpu, gpu_memory))
    chosen = Options(
        devices=options.devices(device) if device is not None else named[:1] or ("cuda",),
        devices_chosen=device is not None,
        simulate=simulate,
        steps=steps or STEPS,
        steps_chosen=steps is not None,
        timeout=timeout or settings.timeout,
        budget=card.memory if card else None,
        card=card,
        rules=policy.wanted_rules(),
    )
    script = Script(arguments, named, allow_writes, allow_network, _ranks(ranks), stand_in=settings.accepts(stand_in))
    if (mode := options.fixing(fix, diff)) and allow_writes:
        raise UsageError(f"--{mode} runs the script several times, so it cannot go with --allow-writes")

    def gather_with(show: running.Progress) -> fixing.Gather:
        return lambda drafts, _: [
            _gather(
                target, script, replace(chosen, rules=None, drafts=drafts), contextlib.nullcontext(show), True, verbose
            )
        ]

    with interrupts.deferred():
        if mode:
            report = fixing.carry_out(mode, "run", gather_with, policy, settings, destinations)
        else:
            evidence = _gather(target, script, chosen, destinations.progress(settings), quiet, verbose)
            destinations.deliver(report := diagnosis.diagnose("run", [evidence], policy))
    raise typer.Exit(report.exit_status)


def _ranks(asked: int | None) -> int | None:
    """Under torchrun, the first process of each machine watches all its ranks, so that there is one report."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return asked
    if os.environ.get("LOCAL_RANK", "0") != "0":
        raise typer.Exit
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _gather(
    target: Target,
    script: Script,
    chosen: Options,
    progress: contextlib.AbstractContextManager[running.Progress],
    quiet: bool,
    verbose: bool,
) -> Evidence:
    """The spinner gives way to the script's own output."""
    last = b"\n"
    with contextlib.ExitStack() as spinner:
        show = spinner.enter_context(progress)

        def echo(data: bytes) -> None:
            nonlocal last
            if quiet:
                return
            if sys.stderr.isatty() and not verbose:
                spinner.close()
            sys.stderr.buffer.write(data)
            sys.stderr.flush()
            last = data[-1:]

        try:
            return planner.with_trace(running.gather(target, script, chosen, show, echo), script, show)
        finally:
            if last != b"\n":  # a progress bar that was stopped half way
                print(file=sys.stderr)
