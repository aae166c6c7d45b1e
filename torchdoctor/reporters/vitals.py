"""The rows that the text report shows for every model, healthy or not."""

from collections.abc import Iterator

from rich.text import Text

from torchdoctor.records.batch import NoSpread, Spread
from torchdoctor.records.inputs import as_flag
from torchdoctor.records.memory import Iterations
from torchdoctor.records.progress import Given
from torchdoctor.records.report import TargetReport, Verdict
from torchdoctor.records.stand_ins import StandIn
from torchdoctor.records.units import format_size
from torchdoctor.reporters import reasons, run_summary, wording
from torchdoctor.reporters.console import sparkline, text
from torchdoctor.source import places

Row = tuple[str, Text]
_HEADINGS = {"init": "arguments", "input": "inputs", "variables": "variables"}
_OUTCOMES = {"passed": "green", "failed": "red", "incomplete": "yellow"}


def rows(target: TargetReport) -> Iterator[Row]:
    yield from given_rows(target.given)
    yield from stand_in_rows(target.stand_ins)
    if target.parameters:
        yield "size", _size(target)
    if target.run:
        yield from run_summary.rows(target.run)
    if target.iterations:
        yield "memory", _memory(target.iterations)
    if repeats := target.repeats:
        each = f"{format_size(repeats.bytes_each)} for each of {repeats.count} passes through `{repeats.layer}`"
        yield "", text(f"one forward saves {each}; backward frees it")
    for number, verdict in enumerate(target.verdicts):
        yield "" if number else "devices", _verdict(verdict)
    for number, line in enumerate(wording.proved(target)):
        yield "" if number else "proved", text((line, "green"))
    if target.spread:
        yield from _spread(target.spread)
    yield from (("note", text(reasons.words(remark))) for remark in target.remarks)
    if reason := reasons.joined(target.reasons):
        yield target.status.replace("_", " "), text((reason, "yellow"))


def given_rows(givens: tuple[Given, ...]) -> Iterator[Row]:
    return ((_HEADINGS[given.what], _given(given)) for given in givens if given.values)


def stand_in_rows(stand_ins: tuple[StandIn, ...]) -> Iterator[Row]:
    for number, each in enumerate(stand_ins):
        where = f"  ({places.file_and_line(each.at)})" if each.at else ""
        yield "" if number else "stand-ins", text((each.what, "yellow"), f": {each.gave}", (where, "dim"))


def _given(given: Given) -> Text:
    if given.source == "guess" and given.what != "variables":
        flags = " ".join(as_flag(given.what, value) for value in given.values)
        return text(("guessed: ", "yellow"), flags)
    source = {"guess": "guessed", "settings": "from pyproject.toml", "flag": f"from --{given.what}"}.get(
        given.source, ""
    )
    if given.at:
        source = places.file_and_line(given.at) if given.source == "script" else places.line(given.at)
    return text(", ".join(given.values), (f"  ({source})", "dim"))


def _size(target: TargetReport) -> Text:
    assert target.parameters
    line = f"{target.parameters.count:,} parameters, {format_size(target.parameters.size)}"
    if target.peak_bytes is not None:
        device = target.memory.device if target.memory else "cuda"
        loop = "" if target.run else "AdamW, "
        line += f"; a training step peaks at {format_size(target.peak_bytes)} ({loop}simulated {device})"
    guessed = any(given.source == "guess" for given in target.given)
    return text(line, ("; guessed sizes, so yours were not checked" if guessed else "", "dim"))


def _memory(iterations: Iterations) -> Text:
    def series(name: str, sizes: tuple[int, ...]) -> str:
        first, last = format_size(sizes[0]), format_size(sizes[-1])
        return f"{name} {sparkline(sizes)} " + (f"flat at {last}" if first == last else f"{first} to {last}")

    return text(series("tensors", iterations.tensor_bytes), ", ", series("process", iterations.process_bytes))


def _verdict(verdict: Verdict) -> Text:
    device = f"{verdict.device} ({'simulated' if verdict.simulated else 'real'})"
    why = f": {', '.join(verdict.rules)}" if verdict.rules else ""
    return text(f"{device:<18}", (verdict.outcome, _OUTCOMES[verdict.outcome]), why)


def _spread(spread: Spread | NoSpread) -> Iterator[Row]:
    if isinstance(spread, NoSpread):
        yield "NaN spread", text((f"not shown: {reasons.NO_SPREAD[spread.reason]}", "dim"))
        return

    def cells(flags: tuple[bool, ...]) -> list[tuple[str, str]]:
        return [("■ ", "red") if flag else ("· ", "dim") for flag in flags]

    strays = sum(reached and not planted for planted, reached in zip(spread.planted, spread.reached, strict=True))
    result = "it stays in its own sample" if any(spread.reached) else "it does not come out"
    if strays:
        result = f"it reaches {strays} of the {len(spread.planted) - 1} other samples"
    yield "NaN spread", text("in  ", *cells(spread.planted), (f" planted in {spread.where}, axis {spread.axis}", "dim"))
    yield "", text("out ", *cells(spread.reached), (f" {result}", "red" if strays else "dim"))
