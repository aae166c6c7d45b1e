"""The options that commands share, and how their text is read."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option

from torchdoctor import reporters
from torchdoctor.planning import cards
from torchdoctor.records.common import UsageError
from torchdoctor.records.inputs import parse_input
from torchdoctor.records.job import DEVICES
from torchdoctor.records.units import parse_size
from torchdoctor.source.reading import parse_arguments

MAX_STEPS = 1_000_000

Init = Annotated[str | None, Option(metavar="ARGS", help='Constructor arguments: "d_model=64, heads=4".')]
Input = Annotated[
    list[str] | None,
    Option("--input", metavar="SPEC", help='One input; repeatable: "x=f32[8,3,224,224]", "i64[8,128]<50257".'),
]
Device = Annotated[str | None, Option(metavar="LIST", help="Any of cpu,cuda,mps: real where present, else simulated.")]
Simulate = Annotated[bool, Option("--simulate", help="Simulate a device even where it is present.")]
Steps = Annotated[int, Option(min=1, max=MAX_STEPS, metavar="N", help="Training iterations.")]
Timeout = Annotated[float, Option(min=0.01, metavar="SECONDS", help="Limit for one target, all its devices together.")]
Gpu = Annotated[str | None, Option(metavar="NAME", help="The memory budget: a known card, or `local`.")]
GpuMemory = Annotated[str | None, Option(metavar="SIZE", help="The memory budget: 24GiB, 24GB or bytes.")]
Format = Annotated[str, Option(metavar="FORMAT", help=f"For standard output: {', '.join(reporters.FORMATS)}.")]
Reports = Annotated[
    list[str] | None, Option("--report", metavar="FORMAT=PATH", help="Also write this file; repeatable.")
]
Select = Annotated[list[str] | None, Option(metavar="LIST", help="Report only these rules or families.")]
Ignore = Annotated[list[str] | None, Option(metavar="LIST", help="Leave out these rules or families.")]
FailOn = Annotated[str, Option(metavar="error|warning", help="The mildest finding that gives exit status 1.")]
AllowUnchecked = Annotated[
    bool, Option("--allow-unchecked", help="A partial or unchecked target does not change the exit status.")
]


def words(lists: Sequence[str] | None) -> tuple[str, ...]:
    """From an option that may be repeated, and may hold commas."""
    return tuple(dict.fromkeys(word.strip() for text in lists or () for word in text.split(",") if word.strip()))


def devices(text: str) -> tuple[str, ...]:
    chosen = words([text])
    if not chosen or not set(chosen) <= set(DEVICES):
        raise UsageError(f"cannot read `--device {text}`: choose among {','.join(DEVICES)}")
    return chosen


def budget(gpu: str | None, gpu_memory: str | None) -> int | None:
    if gpu and gpu_memory:
        raise UsageError("give --gpu or --gpu-memory, not both")
    return cards.usable_memory(gpu) if gpu else parse_size(gpu_memory) if gpu_memory else None


def check_spelling(init: str | None, inputs: Sequence[str]) -> None:
    """The worker reads these; a slip should not have to wait for it."""
    parse_arguments(init or "")
    for spec in inputs:
        parse_input(spec)
