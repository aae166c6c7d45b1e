"""`torchdoctor memplan`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer import Option

from torchdoctor import config
from torchdoctor.cli import options, terminal
from torchdoctor.cli.completion import completing
from torchdoctor.diagnosis import plans
from torchdoctor.planning import planner, scenarios
from torchdoctor.records import scenario as choices
from torchdoctor.records.common import UsageError
from torchdoctor.records.job import DEVICES, Options, Script
from torchdoctor.records.scenario import Scenario
from torchdoctor.source import scripts
from torchdoctor.supervisor import interrupts

MOST_STEPS = 1000


def _one_of(names: Sequence[str], help: str) -> Any:
    return Option(metavar="NAME", help=f"{help}: {', '.join(names)}.", autocompletion=completing(lambda: names))


def _count(help: str, most: int = scenarios.LARGEST_SIZE) -> Any:
    return Option(min=1, max=most, metavar="N", help=help)


def memplan(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...",
            help="model.py, model.py:Name, package.module:Name, a folder, an expression, or hf:NAME_OR_FOLDER.",
        ),
    ] = None,
    run: Annotated[
        str | None, Option(metavar="SCRIPT", help="Trace this script's own loop. Its arguments follow `--`.")
    ] = None,
    stand_in: options.StandIn = None,
    init: options.Init = None,
    inputs: options.Input = None,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    batch: Annotated[int | None, _count("Resize the batch, on each GPU.")] = None,
    seq_len: Annotated[int | None, _count("Resize the sequence axis.")] = None,
    dtype: Annotated[str | None, _one_of(choices.FLOAT_TYPES, "Convert the weights and inputs")] = None,
    autocast: Annotated[str | None, _one_of(choices.AUTOCAST_TYPES, "Run forward under autocast")] = None,
    optimizer: Annotated[str | None, _one_of(choices.OPTIMIZERS, "Train with")] = None,
    accumulate: Annotated[int, _count("Split the batch into N micro-batches, and accumulate their gradients.")] = 1,
    checkpointing: Annotated[bool, Option("--checkpointing", help="Recompute each block's activations.")] = False,
    inference: Annotated[bool, Option("--inference", help="Forward alone, in eval mode, with no gradients.")] = False,
    gpus: Annotated[int, _count("Plan one rank of N.", scenarios.MOST_GPUS)] = 1,
    strategy: Annotated[str | None, _one_of(choices.STRATEGIES, "With --gpus")] = None,
    device: Annotated[str | None, _one_of(DEVICES, "The card's own, else cuda")] = None,
    simulate: Annotated[bool, Option("--simulate", hidden=True)] = False,  # a plan is always simulated
    steps: Annotated[int | None, _count("Optimizer steps: 2, or at most 5 with --run.", MOST_STEPS)] = None,
    timeout: options.Timeout = None,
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
    """Predict the memory that training needs, without allocating it: will it fit, and what would make it.

    \b
    Examples:
      torchdoctor memplan model.py --gpu rtx4090
      torchdoctor memplan "nn.Linear(347904, 317644)" --batch 8
      torchdoctor memplan hf:gpt2 --batch 16 --seq-len 1024 --autocast bfloat16
      torchdoctor memplan --run train.py --gpu-memory 24GiB -- --epochs 3
    """
    destinations = terminal.Destinations(format, reports or (), "write_plans", quiet, verbose)
    settings = config.load()
    policy = settings.policy(allow_unchecked=allow_unchecked)
    policy = settings.with_baseline(policy, baseline, no_baseline, update_baseline, max_growth)
    options.check_spelling(init, inputs or ())
    if device is not None and len(options.devices(device)) > 1:
        raise UsageError("a plan is for one device: give --device cuda, mps or cpu")
    device = device and options.devices(device)[0]
    card = options.card(*settings.budget(gpu, gpu_memory), device)
    device = card.device if card else device or "cuda"
    asked = Scenario(batch, seq_len, dtype, autocast, optimizer, accumulate, checkpointing, inference, gpus)
    scenario = scenarios.checked(replace(asked, strategy=strategy or asked.strategy), device, is_script=bool(run))
    steps = steps or (choices.SCRIPT_STEPS if run else choices.STEPS)
    chosen = Options((device,), True, True, steps, timeout or settings.timeout, init, tuple(inputs or ()), card=card)
    with interrupts.deferred():
        with destinations.progress(settings) as show:
            if run:
                if init or inputs:
                    raise UsageError(
                        "--init and --input do not go with --run: the script makes its own model and inputs"
                    )
                target, arguments = scripts.locate([run, *(targets or ())])
                script = Script(arguments, scripts.accelerators(target, arguments), stand_in=settings.accepts(stand_in))
                report = planner.plan_script(target, script, chosen, scenario, show, policy.allow_unchecked)
            else:
                chosen = replace(chosen, presets=settings.presets())
                report = planner.plan(targets or (), chosen, scenario, show, policy.allow_unchecked, settings.expand)
        report = plans.judge(report, chosen, policy)
        destinations.deliver(report)
    raise typer.Exit(report.exit_status)
