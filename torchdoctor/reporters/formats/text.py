"""The report for people: each model's vital signs, then each finding as a compiler would put it."""

import io
from collections.abc import Iterator
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from torchdoctor.records.common import Span
from torchdoctor.records.fault import Severity
from torchdoctor.records.plan import PlanReport
from torchdoctor.records.proofs import Grid
from torchdoctor.records.report import Excerpt, Finding, Report, TargetReport
from torchdoctor.records.structure import ModuleTree
from torchdoctor.records.units import count_of
from torchdoctor.reporters import plan_text, reasons, vitals, wording
from torchdoctor.reporters.console import changed_row, console_for, print_hanging, printable, text
from torchdoctor.source import places

MAX_LINE = 200
_COLOURS = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_OUTCOMES = {"passed": "green", "failed": "red", "incomplete": "yellow"}
_GUTTER = "bold blue"


def write(report: Report, stream: TextIO) -> None:
    console = console_for(stream)
    if report.detail == "quiet":
        _print_findings(report, console)
        for target, _ in wording.gaps(report):
            if not target.gap_in_baseline:
                print_hanging(console, text(), text((wording.gap(target), "yellow")))
        if report.fixing and (said := wording.mending(report)):
            print_hanging(console, text(), text(said))
        if report.findings or report.exit_status:
            print_hanging(console, text(), text(*_conclusion(report)))
        return
    if len(report.targets) > 1:
        _print_overview(report, console)
    for target in report.targets:
        _print_target(target, report, console)
    _print_findings(report, console)
    _print_left_out(report, console)
    if said := wording.mending(report):
        print_hanging(console, text(), text(said))
    print_hanging(console, text(), text(*_conclusion(report)))


def write_plans(plans: PlanReport, stream: TextIO) -> None:
    console = console_for(stream)
    if plans.detail == "quiet" and plans.plans:
        for plan in plans.deciding:
            print_hanging(console, text(), text((plan.target, "bold"), " ", plan_text.verdict(plan)))
    else:
        plan_text.write(plans, stream)
    for finding in plans.report.findings:
        if finding.rule != "over-budget":  # the plan has said that
            console.print()
            _print_finding(finding, plans.report, console)
    for target in plans.report.targets:
        for remark in target.remarks:
            print_hanging(console, text(), text((f"{target.name}: {reasons.words(remark)}", "yellow")))
    _print_left_out(plans.report, console)


def plain(finding: Finding, report: Report) -> str:
    """One finding, for another format to quote."""
    _print_finding(finding, report, console_for(stream := io.StringIO()))
    return stream.getvalue().rstrip("\n")


def _print_overview(report: Report, console: Console) -> None:
    # A CI runner would take a line that starts with `::` for a command.
    names = (printable(":".join(filter(None, wording.title(target)[::-1]))) for target in report.targets)
    leads = [f"./{name}" if name.lstrip().startswith("::") else name for name in names]
    width = max(map(cell_len, leads))
    for lead, target in zip(leads, report.targets, strict=True):
        words, outcome = wording.standing(target)
        print_hanging(console, text(lead, " " * (width - cell_len(lead) + 2)), text((words, _OUTCOMES[outcome])))
    console.print()


def _print_target(target: TargetReport, report: Report, console: Console) -> None:
    name, file = wording.title(target)
    name = f"./{name}" if name.lstrip().startswith("::") else name
    print_hanging(console, text(), text((name, "bold"), (file and f"  {file}", "dim")))
    rows = list(vitals.rows(target))
    if report.detail == "verbose" and target.tree:
        rows += [("" if number else "modules", row) for number, row in enumerate(_tree_rows(target.tree))]
    for heading, body in rows:
        print_hanging(console, text((f"  {heading:<12}", "dim")), body)
    console.print()


def _tree_rows(tree: ModuleTree) -> list[Text]:
    rows = []
    for branch in tree.branches:
        name = branch.layer.path.rpartition(".")[2]
        shapes = f"  {branch.inputs} -> {branch.outputs or '?'}" if branch.inputs is not None else ""
        rows.append(text("  " * branch.depth, f"{name}: " if name else "", branch.layer.kind, (shapes, "dim")))
    return rows + [text(f"and {tree.left_out:,} more")] * bool(tree.left_out)


def _print_findings(report: Report, console: Console) -> None:
    for finding in report.fixed:
        print_hanging(console, text(), text((f"fixed[{finding.rule}]", "bold green"), (f": {finding.message}", "bold")))
        console.print(text(("  --> ", _GUTTER), places.file_and_line(finding.at)))
        for row in finding.fix.patch if finding.fix else ():
            console.print(text(("   | ", _GUTTER)), changed_row(row), sep="")
        _print_notes(wording.fix_notes(finding.fix) if finding.fix else [], "  ", console)
        console.print()
    for finding in report.findings:
        _print_finding(finding, report, console)
        console.print()


def _print_finding(finding: Finding, report: Report, console: Console) -> None:
    margin, kind = _margin(finding), f"{finding.severity.value}[{finding.rule}]"
    print_hanging(console, text(), text((kind, _COLOURS[finding.severity]), (f": {finding.message}", "bold")))
    console.print(text((f"{margin}--> ", _GUTTER), f"{places.file_and_line(finding.at)}:{finding.at.column}"))
    if rows := excerpt_rows(finding, console.width if console.is_terminal else None):
        for row in text((f"{margin} |", _GUTTER)), *rows, text((f"{margin} |", _GUTTER)):
            console.print(row)
    if finding.grid:
        print_hanging(console, text((f"{margin} = ", _GUTTER)), text(wording.grid_title(finding.grid)))
        for row in _grid_rows(finding.grid):
            console.print(text(f"{margin}   "), row, sep="")
    notes = [*(("note", note) for note in wording.notes(finding, report)), ("help", finding.help)]
    _print_notes(notes + (wording.fix_notes(finding.fix) if finding.fix else []), margin, console)


def _print_notes(notes: list[tuple[str, str]], margin: str, console: Console) -> None:
    for kind, body in notes:
        print_hanging(console, text((f"{margin} = ", _GUTTER), (f"{kind}: ", "bold")), text(body))


def _grid_rows(grid: Grid) -> Iterator[Text]:
    yield text(("  " + "".join(f" {step}" for step in range(len(grid.reached))), "dim"))
    for output, row in enumerate(grid.reached):
        cells = [
            (" ·", "dim") if not hit else (" X", "bold red") if step > output else (" ■", "")
            for step, hit in enumerate(row)
        ]
        yield text((f" {output}", "dim"), *cells, ("" if output else "   X: from the future", "dim"))


def _margin(finding: Finding) -> str:
    return " " * len(str(finding.at.line + len(finding.excerpt.lines) - 1 if finding.excerpt else ""))


def excerpt_rows(finding: Finding, width: int | None = None) -> list[Text]:
    """The code and its underline. A line that is too long is cut, around what is underlined."""
    if not finding.excerpt:
        return []
    margin, colour = _margin(finding), _COLOURS[finding.severity]
    room = max(width - len(margin) - 3, 16) if width else MAX_LINE
    start, stop = _underlined(finding.at, finding.excerpt)
    skip = max(min(stop - room + 1, start - 4), 0) if stop > room else 0
    carets = " " * (start - skip) + "^" * max(min(stop - skip, room) - (start - skip), 1)
    rows = []
    for number, source in enumerate(finding.excerpt.lines, finding.excerpt.first_line):
        line = places.cell_and_line(Span(finding.at.file, number))[1]
        rows.append(text((f"{line:>{len(margin)}} | ", _GUTTER), _window(_displayed(source), skip, room)))
        if number == finding.at.line:
            marks = [f"{carets} {finding.label}".rstrip()]
            if width and cell_len(marks[0]) > room:
                marks = [carets, *(row.plain for row in text(finding.label).wrap(Console(), room) if row.plain)]
            rows += [text((f"{margin} | ", _GUTTER), (mark, colour)) for mark in marks]
    return rows


def _displayed(source: str) -> str:
    return printable(source.replace("\t", "    "))


def _underlined(at: Span, excerpt: Excerpt) -> tuple[int, int]:
    row = excerpt.lines[0]
    end = at.end_column - 1 if at.end_line == at.line else len(row.rstrip())
    return cell_len(_displayed(row[: at.column - 1])), cell_len(_displayed(row[:end]))


def _window(row: str, skip: int, room: int) -> str:
    if skip:
        dropped = len(set_cell_size(row, skip + 1))  # with the whole of a wide character that the cut goes through
        row = "…".ljust(cell_len(row[:dropped]) - skip) + row[dropped:]
    cut = Text(row)
    cut.truncate(room, overflow="ellipsis")
    return cut.plain


def _print_left_out(report: Report, console: Console) -> None:
    if report.detail == "verbose":
        for why, findings in ("suppressed", report.hidden.suppressed), ("in the baseline", report.hidden.baselined):
            for found in findings:
                console.print(text((f"{why}: {places.file_and_line(found.at)} {found.rule}: {found.message}", "dim")))
    for said in wording.left_out(report):
        print_hanging(console, text(), text((said, "dim")))


def _conclusion(report: Report) -> list[str | tuple[str, str]]:
    colour = f"bold {_OUTCOMES[wording.outcome(report)]}"
    if not report.targets:
        return [(wording.conclusion(report), colour)]
    parts: list[str | tuple[str, str]] = [
        (wording.tally(report), colour),
        f" in {count_of(len(report.targets), 'target')}",
    ]
    if short := wording.shortfall(report):
        parts.append((f" ({short})", "bold yellow"))
    if report.findings:
        parts.append(f"; details: torchdoctor explain {report.findings[0].rule}")
    return parts
