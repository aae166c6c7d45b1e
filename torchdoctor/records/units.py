"""Sizes and counts as people read and write them."""

import re
from collections.abc import Sequence

from torchdoctor.records.common import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d+)?(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?)b?|b|bytes)?\s*", re.IGNORECASE | re.ASCII)


def format_size(size: float) -> str:
    for unit, name in (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"):
        if abs(size) >= unit:
            return f"{size / unit:,.2f} {name}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    for unit, name, least in (3600, "h", 2), (60, "min", 2), (1, "s", 1), (1e-3, "ms", 0):
        if seconds >= least * unit:
            return f"{roughly(seconds / unit)} {name}"
    return "no time"


def roughly(number: float) -> str:
    """To two figures, as suits an estimate."""
    return f"{float(f'{number:.2g}'):,.10g}"


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(re.sub(r"(?<=\d)[_,](?=\d{3}(?!\d))", "", text))
    if not match:
        raise UsageError(f"`{text}` is not a size: write 24GiB, 24GB or a number of bytes")
    number, prefix, binary = match.groups()
    scale = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
    return round(float(number) * scale)


def rounded_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: Sequence[str], most: int = 4) -> str:
    """Names in backticks, cut short."""
    shown = ", ".join(f"`{name}`" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
