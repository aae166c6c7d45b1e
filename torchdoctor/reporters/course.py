"""What the text and JSON reports say of a script's loop: its steps as plots, and the writes that were diverted."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.text import Text

from torchdoctor.records.loop import Course
from torchdoctor.records.units import count_of, format_size
from torchdoctor.reporters.console import sparkline, text
from torchdoctor.source.paths import shown

WIDTH = 32
MAX_WRITES = 6
_NOUNS = {"update": "step", "backward": "backward call", "forward": "prediction"}
_ENDINGS = {"finished": "the script finished", "limit": "stopped at the limit (--steps)", "stopped": ""}


def rows(course: Course) -> Iterator[tuple[str, Text]]:
    if account := _account(course):
        yield "loop", text(account)
    for heading, values in (
        ("loss", [step.loss for step in course.steps]),
        ("grad norm", [step.gradient_norm for step in course.steps]),
    ):
        if known := [value for value in values if value is not None]:
            yield heading, text(*_plot(known, _number, from_zero=heading != "loss"))
    if course.steps:
        sizes = [step.size for step in course.steps]
        yield (
            "memory",
            text(*_plot(sizes, format_size, from_zero=True), f"; peak {format_size(max(course.peak, *sizes))}"),
        )
    for number, path in enumerate(course.writes[:MAX_WRITES]):
        yield "" if number else "not written", text(shown(path))
    if course.writes:
        rest = f"and {len(course.writes) - MAX_WRITES:,} more; " if len(course.writes) > MAX_WRITES else ""
        yield "", text((f"{rest}the script's writes went to a scratch folder (--allow-writes)", "dim"))


def _account(course: Course) -> str:
    steps, parts = course.steps, []
    if steps:
        by = f" of {' and '.join(course.updaters)}" if course.updaters else ""
        parts.append(count_of(len(steps), _NOUNS[steps[0].kind]) + by)
    if steps and steps[0].kind == "update":
        if (each := course.backwards // len(steps)) > len(course.updaters):
            parts.append(f"{each} backward calls each")
        if skipped := sum(step.skipped for step in steps):
            parts.append(f"{skipped} skipped by the GradScaler")
        parts += [count_of(course.epochs, "epoch")] * bool(course.epochs)
        parts += [count_of(course.validations, "validation")] * bool(course.validations)
    elif course.ending != "stopped":
        parts.append("no weight was updated")
    parts += [f"{course.ranks} ranks"] * (course.ranks > 1)
    return "; ".join(filter(None, (", ".join(parts), _ENDINGS[course.ending])))


def _plot(values: Sequence[float], spell: Callable[[float], str], from_zero: bool) -> list[str | tuple[str, str]]:
    """A column is the mean of its steps, and `!` where one of them is NaN or Inf."""
    count = min(len(values), WIDTH)
    columns = (values[index * len(values) // count : (index + 1) * len(values) // count] for index in range(count))
    means = [sum(column) / len(column) for column in columns]
    floor = 0 if from_zero else min(filter(math.isfinite, means), default=0)
    bars = sparkline([mean - floor if math.isfinite(mean) else 0 for mean in means], WIDTH)
    cells = [(bar, "cyan") if math.isfinite(mean) else ("!", "bold red") for bar, mean in zip(bars, means, strict=True)]
    first, last = spell(values[0]), spell(values[-1])
    return [*cells, f" {first}" if first == last else f" {first} to {last}"]


def _number(value: float) -> str:
    return "NaN" if math.isnan(value) else "Inf" if math.isinf(value) else f"{value:.4g}"


def fields(course: Course) -> dict[str, Any]:
    """JSON has no NaN, so one is written as a string."""

    def plain(value: float | None) -> float | str | None:
        return value if value is None or math.isfinite(value) else _number(value)

    return {
        "ending": course.ending,
        "counted_by": course.steps[0].kind if course.steps else None,
        "epochs": course.epochs,
        "validations": course.validations,
        "ranks": course.ranks,
        "peak_bytes": course.peak,
        "steps": [
            {"loss": plain(s.loss), "gradient_norm": plain(s.gradient_norm), "bytes": s.size, "skipped": s.skipped}
            for s in course.steps
        ],
        "diverted_writes": [shown(path) for path in course.writes],
    }
