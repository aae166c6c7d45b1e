"""Values that a flag, a setting and an argument of the Python API all spell the same way."""

import re
from collections.abc import Sequence

from torchdoctor.planning import local_gpus, scenarios
from torchdoctor.records.common import UsageError
from torchdoctor.records.inputs import parse_input
from torchdoctor.records.job import DEVICES
from torchdoctor.records.scenario import AUTOCAST_TYPES
from torchdoctor.source.reading import parse_arguments

MAX_STEPS = 1_000_000
_PERCENTAGE = re.compile(r"\s*(\d{1,9}(?:\.\d+)?)\s*%\s*", re.ASCII)


def words(lists: Sequence[str] | None) -> tuple[str, ...]:
    """From an option that may be repeated, and may hold commas."""
    lists = [lists] if isinstance(lists, str) else lists or ()
    return tuple(dict.fromkeys(word.strip() for text in lists for word in text.split(",") if word.strip()))


def devices(lists: Sequence[str]) -> tuple[str, ...]:
    chosen = tuple(dict.fromkeys(map(_device, words(lists))))
    if not chosen or not set(chosen) <= set(DEVICES):
        raise UsageError(f"`{','.join(chosen)}` is not a list of devices: choose among {','.join(DEVICES)}")
    return chosen


def _device(word: str) -> str:
    kind, _, index = word.lower().partition(":")
    if kind == "cuda" and index.isdecimal() and int(index) and local_gpus.find():
        raise UsageError(f"`{word}`: write `--device cuda`, and choose the GPU with CUDA_VISIBLE_DEVICES={index}")
    return {"gpu": "cuda", "metal": "mps"}.get(kind, kind) if index.isdecimal() or not index else word


def share(text: str) -> float:
    """The sign is required: a bare 0.1 could mean either."""
    if not (match := _PERCENTAGE.fullmatch(text)):
        raise UsageError(f"`{text}` is not a percentage: write it like 10%")
    return float(match[1]) / 100


def autocast(name: str | None, devices: tuple[str, ...]) -> str | None:
    if name is not None and devices == ("cpu",):
        raise UsageError(f"cannot use `--autocast {name}` on the CPU alone: check on cuda or mps")
    return scenarios.among(AUTOCAST_TYPES, "--autocast", name)


def check_spelling(init: str | None, inputs: Sequence[str]) -> None:
    """The worker reads these; a slip should not have to wait for it."""
    parse_arguments(init or "")
    for spec in inputs:
        parse_input(spec)
