"""The geometry of the HTML report's charts, in a box of 100 by 100 that the page stretches."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchdoctor.records.plan import Moment
from torchdoctor.records.units import format_size

MAX_POINTS = 400


@dataclass(frozen=True)
class Chart:
    title: str
    summary: str
    top: str
    bottom: str
    areas: tuple[tuple[str, str], ...]  # a class for its colour, and its outline
    line: str
    axis: tuple[str, ...]  # the labels beneath, from left to right
    legend: tuple[str, ...] = ()


def series(title: str, values: Sequence[float | None], spell: Callable[[float], str], unit: str) -> Chart | None:
    """The scale includes zero, so that a flat series looks flat. NaN and Inf are marked, and break the line."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    finite = list(filter(math.isfinite, known))
    low, high = min([0, *finite]), max([0, *finite])
    stride = math.ceil(len(values) / MAX_POINTS)
    width = 100 / max(len(values) - 1, 1)
    path, pen = "", "M"
    for index in sorted({*range(0, len(values), stride), len(values) - 1}):
        if (value := values[index]) is not None and math.isfinite(value):
            path += f"{pen}{index * width:.2f},{_height(value, low, high)}h{100 if len(values) == 1 else 0}"
            pen = "L"
        elif value is not None:
            pen = "M"
    broken = [index for index, value in enumerate(values) if value is not None and not math.isfinite(value)]
    edges = ((max((index - 0.5) * width, 0), min((index - 0.5 + stride) * width, 100)) for index in broken[::stride])
    bands = "".join(f"M{left:.2f},0H{right:.2f}V100H{left:.2f}Z" for left, right in edges)
    first, last = spell(known[0]), spell(known[-1])
    summary = f"flat at {last}" if len(set(map(spell, known))) == 1 else f"{first} to {last}"
    if broken:
        summary += f"; not finite at {unit} {broken[0] + 1}"
    areas = (("broken", bands),) if broken else ()
    return Chart(title, summary, spell(high), spell(low), areas, path, (f"{unit} 1", f"{len(values):,}"))


def step(timeline: Sequence[Moment]) -> Chart | None:
    if not timeline:
        return None
    high, width = max(moment.allocated for moment in timeline), 100 / len(timeline)
    areas, start = [], 0.0
    for phase, group in itertools.groupby(timeline, lambda moment: moment.phase):
        stairs = [f"V{_height(moment.allocated, 0, high)}h{width:.3f}" for moment in group]
        areas.append((phase, f"M{start:.3f},100{''.join(stairs)}V100Z"))
        start += width * len(stairs)
    phases = tuple(dict.fromkeys(phase for phase, _ in areas))
    summary = f"peaks at {format_size(high)}"
    return Chart("Memory through a step", summary, format_size(high), "0 B", tuple(areas), "", (), phases)


def _height(value: float, low: float, high: float) -> str:
    return f"{100 - (value / 2 - low / 2) / ((high / 2 - low / 2) or 1) * 100:.2f}"  # halved, so as not to overflow
