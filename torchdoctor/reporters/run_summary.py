"""What the text and JSON reports say of a script's loop: its steps as plots, and the writes that were diverted."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.text import Text

from torchdoctor.records.loop import RunSummary
from torchdoctor.records.units import count_of, format_size
from torchdoctor.reporters.console import sparkline, text
from torchdoctor.source.paths import shown

WIDTH = 32
MAX_WRITES = 6
_NOUNS = {"update": "step", "backward": "backward call", "forward": "prediction"}
_ENDINGS = {"finished": "the script finished", "limit": "stopped at the limit (--steps)", "stopped": ""}


def rows(run: RunSummary) -> Iterator[tuple[str, Text]]:
    if account := _account(run):
        yield "loop", text(account)
    for heading, values in (
        ("loss", [step.loss for step in run.steps]),
        ("grad norm", [step.gradient_norm for step in run.steps]),
    ):
        if known := [value for value in values if value is not None]:
            yield heading, text(*_plot(known, _number, from_zero=heading != "loss"))
    if run.steps:
        sizes = [step.size for step in run.steps]
        yield (
            "memory",
            text(*_plot(sizes, format_size, from_zero=True), f"; peak {format_size(max(run.peak, *sizes))}"),
        )
    if total := sum(seconds for _, seconds in run.seconds):
        shares = ", ".join(f"{phase} {seconds / total:.0%}" for phase, seconds in run.seconds)
        yield (
            "time",
            text(f"{total * 1000:,.1f} ms a step: {shares}", ("  (on this machine, less our own cost)", "dim")),
        )
    for number, path in enumerate(run.writes[:MAX_WRITES]):
        yield "" if number else "not written", text(shown(path))
    if run.writes:
        rest = f"and {len(run.writes) - MAX_WRITES:,} more; " if len(run.writes) > MAX_WRITES else ""
        yield "", text((f"{rest}the script's writes went to a scratch folder (--allow-writes)", "dim"))


def _account(run: RunSummary) -> str:
    steps, parts = run.steps, []
    if steps:
        by = f" of {' and '.join(run.updaters)}" if run.updaters else ""
        parts.append(count_of(len(steps), _NOUNS[steps[0].kind]) + by)
    if steps and steps[0].kind == "update":
        if (each := run.backwards // len(steps)) > len(run.updaters):
            parts.append(f"{each} backward calls each")
        if skipped := sum(step.skipped for step in steps):
            parts.append(f"{skipped} skipped by the GradScaler")
        parts += [count_of(run.epochs, "epoch")] * bool(run.epochs)
        parts += [count_of(run.validations, "validation")] * bool(run.validations)
    elif run.ending != "stopped":
        parts.append("no weight was updated")
    parts += [f"{run.ranks} ranks"] * (run.ranks > 1)
    return "; ".join(filter(None, (", ".join(parts), _ENDINGS[run.ending])))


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


def fields(run: RunSummary) -> dict[str, Any]:
    """JSON has no NaN, so one is written as a string."""

    def plain(value: float | None) -> float | str | None:
        return value if value is None or math.isfinite(value) else _number(value)

    return {
        "ending": run.ending,
        "counted_by": run.steps[0].kind if run.steps else None,
        "epochs": run.epochs,
        "validations": run.validations,
        "ranks": run.ranks,
        "step_seconds": dict(run.seconds) or None,
        "peak_bytes": run.peak,
        "steps": [
            {"loss": plain(s.loss), "gradient_norm": plain(s.gradient_norm), "bytes": s.size, "skipped": s.skipped}
            for s in run.steps
        ],
        "diverted_writes": [shown(path) for path in run.writes],
    }
