"""Plans for people: the verdict, then where the memory goes, then what would change it."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from torchdoctor.records.common import Span
from torchdoctor.records.plan import Memory, Moment, Plan, PlanReport, Request
from torchdoctor.records.units import count_of, format_size
from torchdoctor.reporters import plan_words, reasons, vitals
from torchdoctor.reporters.console import console_for, print_hanging, printable, text
from torchdoctor.source.paths import is_library, shown

Row = tuple[str, Text]
TOP = 5
PLOT_HEIGHT, PLOT_WIDTH, BAR_WIDTH, MAX_SOURCE = 6, 52, 20, 70
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_PHASE_COLOURS = {"setup": "white", "forward": "cyan", "backward": "magenta", "optimizer": "yellow"}
_DURING = {"setup": "before the first forward", "optimizer": "in the update"}
_PART_NAMES = {"context": "CUDA context"}


def write(report: PlanReport, stream: TextIO) -> None:
    console = console_for(stream)
    if not report.plans:
        console.print(text(("nothing to plan: no model was found", "bold yellow")))
    if report.is_survey:
        return _print_surveys(report, console)
    if len(report.plans) > 1:
        _print_overview(report, console)
    for number, plan in enumerate(report.plans):
        if number:
            console.print()
        print_hanging(console, text(), text((plan.target, "bold"), " ", verdict(plan)))
        _print_sections(_sections(plan), console)
    return None


def _print_sections(sections: Iterable[Iterator[Row]], console: Console) -> None:
    for section in filter(None, map(list, sections)):
        console.print()
        for heading, body in section:
            print_hanging(console, text((f"  {heading:<12}", "dim")), body)


def _print_surveys(report: PlanReport, console: Console) -> None:
    for plan, rows in plan_words.surveys(report):
        print_hanging(console, text(), text((plan.target, "bold"), " ", verdict(plan)))
        if plan.memory:
            console.print()
            widths = [max(map(len, column)) for column in zip(plan_words.CARD_HEADINGS, *rows, strict=True)]
            for row in plan_words.CARD_HEADINGS, *rows:
                cells = (
                    cell.ljust(w) if n in (0, 2, 6) else cell.rjust(w)
                    for n, (cell, w) in enumerate(zip(row, widths, strict=True))
                )
                console.print(text((f"  {'  '.join(cells)}".rstrip(), "" if row[2] == "yes" else "dim")))
            _print_sections([_subject(plan), _assumptions(plan)], console)


def _print_overview(report: PlanReport, console: Console) -> None:
    names = [printable(f"{shown(plan.file)}:{plan.target}" if plan.file else plan.target) for plan in report.plans]
    width = max(map(cell_len, names))
    for name, plan in zip(names, report.plans, strict=True):
        console.print(text(name, " " * (width - cell_len(name) + 2), verdict(plan)))
    console.print()


def verdict(plan: Plan) -> tuple[str, str]:
    """Words that follow the target's name, and their style."""
    if plan.memory is None:
        return f"has no plan: {reasons.joined([plan.reason])}", "bold yellow"
    needs = f"needs {'at least ' if plan.reason else ''}{format_size(plan.memory.needed)}"
    guessed = " (with guessed sizes)" if any(given.source == "guess" for given in plan.given) else ""
    guessed = " (on stand-ins)" if plan.stand_ins else guessed
    if plan.budget is None:
        return f"{needs} on {_device(plan)}{guessed}", "bold yellow" if plan.reason else "bold"
    size = format_size(plan.budget.memory)
    budget = f"{plan.budget.name} ({size})" if plan.budget.name else size
    if plan.fits is None:
        return f"may not fit in {budget}: it {needs}{guessed}", "bold yellow"
    if plan.fits:
        return f"fits in {budget}: it {needs}{guessed}", "bold green"
    return f"does not fit in {budget}: short by {format_size(plan.short_by or 0)}{guessed}", "bold red"


def _device(plan: Plan) -> str:
    return "the CPU" if plan.device == "cpu" else f"simulated {plan.device}"


def _sections(plan: Plan) -> Iterator[Iterator[Row]]:
    yield _answers(plan)
    yield _remedies(plan)
    yield _subject(plan)
    if plan.memory:
        yield _breakdown(plan, plan.memory)
        yield _headed("one step", _plot(plan.memory.timeline))
        yield _headed("modules", _modules(plan.memory))
        yield _headed("lines", _lines(plan.memory))
        yield _assumptions(plan)


def _headed(heading: str, bodies: Iterator[Text]) -> Iterator[Row]:
    return zip(itertools.chain([heading], itertools.repeat("")), bodies, strict=False)


def _answers(plan: Plan) -> Iterator[Row]:
    if plan.memory and plan.reason:
        yield "unknown", text((reasons.words(plan.reason), "yellow"))
    if plan.runs_out:
        yield from _headed("runs out", _request(plan.runs_out))
    if plan.max_batch is not None:
        found = f"{plan.max_batch:,}, confirmed by a trace; leave a margin" if plan.max_batch else "not even 1 fits"
        yield "max batch", text(found)
    if said := plan_words.context(plan):
        yield "max context", text(said)
    if said := plan_words.time(plan):
        yield "time", text(said)
    if plan.budget is None and plan.memory and plan.device != "cpu" and not plan.reason:
        cards = ", ".join(f"{card.name} ({format_size(card.memory)})" for card in plan.cards)
        yield "fits on", text(cards or "none of the known cards; name one with --gpu to see what would make it fit")
    if said := plan_words.host(plan):
        is_for_building = plan.device != "cpu" and not plan.scenario.offload and plan.file is not None
        yield (
            "host RAM",
            text((said, "yellow"), '; build it under `with torch.device("meta")`, or on the device' * is_for_building),
        )


def _request(request: Request) -> Iterator[Text]:
    operation = request.operation
    during = _DURING.get(request.phase, f"in {request.phase}")
    step = "" if request.phase == "setup" else f" of step {request.step}"
    layer = f" in `{operation.layer.path}`" if operation.layer else ""
    asks = f"the weights{layer} take" if operation.name == "weights" else f"`{operation.name}`{layer} asks for"
    yield text(f"{during}{step}, when {asks} {format_size(request.size)}")
    if operation.at:
        yield text((_place(operation.at), "bold"), f"  {request.source[:MAX_SOURCE]}")


def _place(at: Span) -> str:
    file = at.file.replace("\\", "/").rpartition("-packages/")[2] if is_library(at.file) else shown(at.file)
    return f"{file}:{at.line}"


def _remedies(plan: Plan) -> Iterator[Row]:
    for rank, remedy in enumerate(plan.remedies, 1):
        heading = "would fit" if rank == 1 else ""
        yield (
            heading,
            text(
                f"{rank}. {format_size(remedy.needed):>10}  ", (remedy.title, "bold"), f": {plan_words.trade(remedy)}"
            ),
        )
        yield from (("", text(" " * 15, (line, "green"))) for line in remedy.code.splitlines())
        yield "", text(" " * 15, (remedy.flags, "dim"))
    if plan.fits is False and not plan.remedies and not plan.reason:
        yield "would fit", text(("none of the changes that were tried: it needs a smaller model or more memory", "red"))
    if plan.tried:
        yield "not enough", text(("; ".join(plan.tried), "dim"))


def _subject(plan: Plan) -> Iterator[Row]:
    if plan.parameters is not None:
        yield "model", text(f"{plan.parameters:,} parameters, {format_size(plan.parameter_bytes or 0)}")
    yield from vitals.given_rows(plan.given)
    yield from vitals.stand_in_rows(plan.stand_ins)
    if plan.unaccepted:
        yield "partial", text((reasons.words(plan.unaccepted), "yellow"))
    if flags := plan.scenario.flags():
        yield "changes", text(flags)
    if plan.inputs and (flags or not any(given.what == "input" for given in plan.given)):
        yield "traced with", text(", ".join(plan.inputs))


def _breakdown(plan: Plan, memory: Memory) -> Iterator[Row]:
    sizes = f"{format_size(memory.allocated)} allocated, {format_size(memory.reserved)} reserved"
    yield "peak", text((sizes, "bold"), f" on {_device(plan)}", " (each GPU)" if plan.scenario.gpus > 1 else "")
    if memory.peak:
        yield from (("", line) for line in _request(memory.peak))
    for name, size in asdict(memory.breakdown).items():
        if plan.device == "cuda" or name not in ("allocator_slack", "context"):
            share = size / (memory.needed or 1)
            label = _PART_NAMES.get(name, name.replace("_", " "))
            yield (
                "",
                text(f"{label:<16}{format_size(size):>13} {share:>4.0%} ", ("█" * round(share * BAR_WIDTH), "cyan")),
            )


def _plot(timeline: tuple[Moment, ...]) -> Iterator[Text]:
    if not timeline:
        return
    edges = [len(timeline) * column // PLOT_WIDTH for column in range(PLOT_WIDTH + 1)]
    slices = (timeline[start : max(end, start + 1)] for start, end in itertools.pairwise(edges))
    columns = [max(moments, key=lambda moment: moment.allocated) for moments in slices]
    top = max(moment.allocated for moment in columns) or 1
    for row in range(PLOT_HEIGHT - 1, -1, -1):
        fills = (round(8 * (moment.allocated / top * PLOT_HEIGHT - row)) for moment in columns)
        cells = [(_EIGHTHS[min(max(f, 0), 8)], _PHASE_COLOURS[m.phase]) for f, m in zip(fills, columns, strict=True)]
        yield text(*cells, (f" {format_size(top)}" if row == PLOT_HEIGHT - 1 else "" if row else " 0", "dim"))
    runs = ((phase, len(list(group))) for phase, group in itertools.groupby(moment.phase for moment in columns))
    yield text(*((f"└{phase}"[:width].ljust(width, "─"), _PHASE_COLOURS[phase]) for phase, width in runs))


def _modules(memory: Memory) -> Iterator[Text]:
    """The same layer of each repeated block makes one row."""
    sizes: Counter[tuple[str, str]] = Counter()
    paths: dict[tuple[str, str], list[str]] = {}
    for share in memory.modules:
        key = re.sub(r"(?<![^.])\d+(?=\.)|(?<=\.)\d+$", "*", share.path, count=1), share.kind
        sizes[key] += share.size
        paths.setdefault(key, []).append(share.path)
    for key, size in sizes.most_common(TOP):
        name, times = (key[0], f" × {len(paths[key])}") if len(paths[key]) > 1 else (paths[key][0], "")
        yield text(f"{format_size(size):>12}  {name}", (f"  {key[1]}{times}" if name != key[1] else "", "dim"))


def _lines(memory: Memory) -> Iterator[Text]:
    for share in memory.lines[:TOP]:
        held = f"  ({count_of(share.tensors, 'tensor')})"
        yield text(f"{format_size(share.size):>12}  {_place(share.at)}  ", (share.source[:MAX_SOURCE] + held, "dim"))


def _assumptions(plan: Plan) -> Iterator[Row]:
    yield "confidence", text((plan.confidence, "" if plan.confidence == "high" else "yellow"))
    listed = (assumption for assumption in plan.assumptions if not plan.reason or assumption.text != plan.reason.detail)
    yield from _headed(
        "assumes", (text((f"- {reasons.words(a)}", "dim" if a.confidence == "high" else "yellow")) for a in listed)
    )
