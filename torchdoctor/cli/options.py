"""The options that commands share, and how their text is read."""

from typing import Annotated, Literal

from typer import Option

from torchdoctor import reporters
from torchdoctor.cli.completion import completing
from torchdoctor.config import values
from torchdoctor.config.values import MAX_STEPS, check_spelling, words
from torchdoctor.diagnosis.policy import known_names
from torchdoctor.planning import cards
from torchdoctor.records.common import UsageError
from torchdoctor.records.job import DEVICES
from torchdoctor.records.scenario import Card
from torchdoctor.records.units import parse_size

__all__ = ["MAX_STEPS", "check_spelling", "words"]


Init = Annotated[str | None, Option(metavar="ARGS", help='Constructor arguments: "d_model=64, heads=4".')]
Input = Annotated[
    list[str] | None,
    Option("--input", metavar="SPEC", help='One input; repeatable: "x=f32[8,3,224,224]", "i64[8,128]<50257".'),
]
Device = Annotated[
    str | None,
    Option(
        metavar="LIST",
        help="Any of cpu,cuda,mps: real where present, else simulated.",
        autocompletion=completing(lambda: DEVICES),
    ),
]
Simulate = Annotated[bool, Option("--simulate", help="Simulate a device even where it is present.")]
Steps = Annotated[int, Option(min=1, max=MAX_STEPS, metavar="N", help="Training iterations.")]
Timeout = Annotated[
    float | None,
    Option(min=0.01, metavar="SECONDS", help="Limit for one target, all its devices together: 300 unless set."),
]
Gpu = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The memory budget: a known card, or `local`. memplan takes `all` too.",
        autocompletion=completing(lambda: ("local", *cards.NAMES)),
    ),
]
GpuMemory = Annotated[str | None, Option(metavar="SIZE", help="The memory budget: 24GiB, 24GB or bytes.")]
Format = Annotated[
    str,
    Option(
        "--format",
        metavar="FORMAT",
        help=f"For standard output: {', '.join(reporters.FORMATS)}.",
        autocompletion=completing(lambda: reporters.FORMATS),
    ),
]
Reports = Annotated[
    list[str] | None, Option("--report", metavar="FORMAT=PATH", help="Also write this file; repeatable.")
]
Select = Annotated[
    list[str] | None,
    Option(metavar="LIST", help="Report only these rules or families.", autocompletion=completing(known_names)),
]
Ignore = Annotated[
    list[str] | None,
    Option(metavar="LIST", help="Leave out these rules or families.", autocompletion=completing(known_names)),
]
FailOn = Annotated[
    str | None,
    Option(
        metavar="error|warning",
        help="The mildest finding that gives exit status 1: warning unless set.",
        autocompletion=completing(lambda: ("error", "warning")),
    ),
]
AllowUnchecked = Annotated[
    bool | None, Option(help="A partial or unchecked target does not change the exit status.", show_default=False)
]
StandIn = Annotated[
    bool | None,
    Option(
        help="Accept made-up data for what is missing, as in CI; or stop there. With neither, the run is partial.",
        show_default=False,
    ),
]
Baseline = Annotated[
    str | None, Option(metavar="PATH", help="What was accepted earlier: torchdoctor-baseline.json, if there is one.")
]
NoBaseline = Annotated[bool, Option("--no-baseline", help="Report everything, accepted or not.")]
UpdateBaseline = Annotated[bool, Option("--update-baseline", help="Accept what this run finds, and its peak memory.")]
MaxGrowth = Annotated[
    str | None, Option(metavar="PERCENT", help="Fail if the peak is this far above the baseline's: 10%.")
]
Fix = Annotated[
    bool, Option("--fix", help="Apply the mends that a second diagnosis verifies, and report what is left.")
]
Diff = Annotated[bool, Option("--diff", help="Print those mends as a patch, and write nothing.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only what is wrong.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Also print each stage, the modules, and what was hidden.")]


def devices(text: str) -> tuple[str, ...]:
    return values.devices([text])


def budget(gpu: str | None, gpu_memory: str | None) -> int | None:
    return found.memory if (found := card(gpu, gpu_memory)) else None


def card(gpu: str | None, gpu_memory: str | None, device: str | None = None) -> Card | None:
    return cards.card_for(gpu, None if gpu_memory is None else parse_size(gpu_memory), device)


def fixing(fix: bool, diff: bool) -> Literal["fix", "diff"] | None:
    if fix and diff:
        raise UsageError("give --fix or --diff, not both")
    return "fix" if fix else "diff" if diff else None
