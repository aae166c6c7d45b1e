"""`torchdoctor memplan`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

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


class Command(TyperCommand):
    """`--offload` may stand alone, which typer has no way to say."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        words, own = list(args), args.index("--") if "--" in args else len(args)
        for position in range(own):
            if words[position] == "--offload" and not set(args[position + 1 : position + 2]) & set(choices.OFFLOADS):
                words[position] += f"={scenarios.ALL_THAT_CAN_BE}"
        return super().parse_args(context, words)


def _surveyed(device: str | None, gpu_memory: str | None, only_cuda: bool) -> tuple[str, ...]:
    if gpu_memory or device == "cpu":
        raise UsageError("`--gpu all` does not go with --gpu-memory or `--device cpu`")
    return (device,) if device else ("cuda",) if only_cuda else ("cuda", "mps")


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
    generate: Annotated[int | None, _count("Prefill --seq-len tokens, then decode N with the cache.")] = None,
    lora: Annotated[int | None, Option(min=1, max=65536, metavar="RANK", help="Freeze it, and train adapters.")] = None,
    lora_targets: Annotated[
        str | None, Option(metavar="LIST", help="The linear layers to adapt: all but the output head unless set.")
    ] = None,
    quantize: Annotated[str | None, _one_of(choices.QUANTISATIONS, "Store frozen linear weights in")] = None,
    gpus: Annotated[int, _count("Plan one rank of N.", scenarios.MOST_GPUS)] = 1,
    strategy: Annotated[str | None, _one_of(choices.STRATEGIES, "With --gpus")] = None,
    offload: Annotated[
        str | None,
        Option(metavar="[optimizer|parameters]", help="Keep these on the host: by default, all that the strategy can."),
    ] = None,
    expandable_segments: Annotated[
        bool, Option("--expandable-segments", help="Use that setting of the allocator.")
    ] = False,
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
    """Predict memory and time without a GPU: will it fit, what would make it, and how long is a step.

    \b
    Examples:
      torchdoctor memplan model.py --gpu rtx4090
      torchdoctor memplan "nn.Linear(347904, 317644)" --batch 8
      torchdoctor memplan hf:gpt2 --batch 16 --seq-len 1024 --autocast bfloat16
      torchdoctor memplan hf:gpt2 --lora 16 --quantize nf4 --gpu all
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
    asked = Scenario(batch, seq_len, dtype, autocast, optimizer, accumulate, checkpointing, inference, gpus)
    asked = replace(asked, lora=lora, lora_targets=lora_targets, quantize=quantize, generate=generate)
    asked = replace(asked, offload=offload, expandable_segments=expandable_segments)
    only_cuda = bool(run or quantize) or scenarios.needs_cuda(asked)
    surveyed = _surveyed(device, gpu_memory, only_cuda) if gpu and gpu.lower() == "all" else ()
    card = None if surveyed else options.card(*settings.budget(gpu, gpu_memory), device)
    device = card.device if card else device or "cuda"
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
                report = planner.plan_script(target, script, chosen, scenario, show, policy.allow_unchecked, surveyed)
            else:
                chosen = replace(chosen, presets=settings.presets())
                report = planner.plan(
                    targets or (), chosen, scenario, show, policy.allow_unchecked, settings.expand, surveyed
                )
        report = plans.judge(report, chosen, policy)
        destinations.deliver(report)
    raise typer.Exit(report.exit_status)
