"""Values that a flag, a setting and an argument of the Python API all spell the same way."""

import re
from collections.abc import Sequence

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
    chosen = words(lists)
    if not chosen or not set(chosen) <= set(DEVICES):
        raise UsageError(f"`{','.join(chosen)}` is not a list of devices: choose among {','.join(DEVICES)}")
    return chosen


def share(text: str) -> float:
    """The sign is required: a bare 0.1 could mean either."""
    if not (match := _PERCENTAGE.fullmatch(text)):
        raise UsageError(f"`{text}` is not a percentage: write it like 10%")
    return float(match[1]) / 100


def check_autocast(autocast: str | None, devices: tuple[str, ...]) -> None:
    if autocast is not None and (autocast not in AUTOCAST_TYPES or devices == ("cpu",)):
        raise UsageError(f"cannot use `--autocast {autocast}`: write float16 or bfloat16, and check on cuda or mps")


def check_spelling(init: str | None, inputs: Sequence[str]) -> None:
    """The worker reads these; a slip should not have to wait for it."""
    parse_arguments(init or "")
    for spec in inputs:
        parse_input(spec)
