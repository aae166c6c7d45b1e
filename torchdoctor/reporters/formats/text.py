"""The report for people: each model's vital signs, then each finding as a compiler would put it."""

from collections import Counter
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console

from torchdoctor.records.common import Span
from torchdoctor.records.report import Excerpt, Finding, Report, Severity, TargetReport
from torchdoctor.records.units import count_of
from torchdoctor.reporters import plan_text, vitals
from torchdoctor.reporters.console import console_for, print_hanging, printable, text
from torchdoctor.source import places
from torchdoctor.source.paths import shown

write_plans = plan_text.write

MAX_LINE = 200
_COLOURS = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_GUTTER = "bold blue"


def write(report: Report, stream: TextIO) -> None:
    console = console_for(stream)
    if len(report.targets) > 1:
        _print_overview(report, console)
    for target in report.targets:
        console.print(text((target.name, "bold"), (f"  {shown(target.file)}", "dim")))
        for heading, body in vitals.rows(target):
            print_hanging(console, text((f"  {heading:<12}", "dim")), body)
        console.print()
    for finding in report.findings:
        _print_finding(finding, report, console)
    print_hanging(console, text(), text(*_conclusion(report)))


def _print_overview(report: Report, console: Console) -> None:
    names = [printable(f"{shown(target.file)}:{target.name}") for target in report.targets]
    width = max(map(cell_len, names))
    for name, target in zip(names, report.targets, strict=True):
        console.print(text(name, " " * (width - cell_len(name) + 2), _standing(target)))
    console.print()


def _standing(target: TargetReport) -> tuple[str, str]:
    failed = dict.fromkeys(rule for verdict in target.verdicts for rule in verdict.rules)
    status = [] if target.status == "checked" else [target.status.replace("_", " ")]
    return ", ".join([*failed, *status]) or "passed", "red" if failed else "yellow" if status else "green"


def _print_finding(finding: Finding, report: Report, console: Console) -> None:
    colour = _COLOURS[finding.severity]
    margin = " " * len(str(finding.at.line + len(finding.excerpt.lines) - 1 if finding.excerpt else ""))
    console.print(text((f"{finding.severity.value}[{finding.rule}]", colour), (f": {finding.message}", "bold")))
    console.print(text((f"{margin}--> ", _GUTTER), f"{places.file_and_line(finding.at)}:{finding.at.column}"))
    if finding.excerpt:
        console.print(text((f"{margin} |", _GUTTER)))
        for number, row in enumerate(finding.excerpt.lines, finding.excerpt.first_line):
            console.print(
                text(
                    (f"{places.cell_and_line(Span(finding.at.file, number))[1]:>{len(margin)}} | ", _GUTTER),
                    _displayed(row)[:MAX_LINE],
                )
            )
            if number == finding.at.line:
                underline = f"{_underline(finding.at, finding.excerpt)} {finding.label}".rstrip()
                console.print(text((f"{margin} | ", _GUTTER), (underline, colour)))
        console.print(text((f"{margin} |", _GUTTER)))
    notes = [f"{_place(related.at, finding.at)}: {related.message}" for related in finding.related if related.at]
    notes += [*finding.notes, *_where_seen(finding, report)]
    for kind, body in *(("note", note) for note in notes), ("help", finding.help):
        print_hanging(console, text((f"{margin} = ", _GUTTER), (f"{kind}: ", "bold")), text(body))
    console.print()


def _displayed(source: str) -> str:
    return printable(source.replace("\t", "    "))


def _underline(at: Span, excerpt: Excerpt) -> str:
    row = excerpt.lines[0]
    end = at.end_column - 1 if at.end_line == at.line else len(row.rstrip())
    start, stop = (min(cell_len(_displayed(row[:column])), MAX_LINE) for column in (at.column - 1, end))
    return " " * start + "^" * max(stop - start, 1)


def _place(at: Span, cause: Span) -> str:
    return places.line(at) if at.file == cause.file else places.file_and_line(at)


def _where_seen(finding: Finding, report: Report) -> list[str]:
    """Nothing for a fault that the CPU shows too."""
    if "cpu" in finding.devices:
        return []
    simulated = {verdict.device for target in report.targets for verdict in target.verdicts if verdict.simulated}
    return ["seen on " + " and ".join(f"simulated {d}" if d in simulated else d for d in finding.devices)]


def _conclusion(report: Report) -> list[str | tuple[str, str]]:
    if not report.targets:
        return [("nothing to check: no model was found", "bold yellow")]
    counts = Counter(finding.severity for finding in report.findings)
    found = ", ".join(count_of(counts[severity], severity.value) for severity in Severity if counts[severity])
    statuses = Counter(target.status for target in report.targets)
    gaps = {"partial": "only partly checked", "not_checked": "not checked"}
    short = [f"{statuses[status]} {words}" for status, words in gaps.items() if statuses[status]]  # type: ignore[index]
    failed = counts[Severity.ERROR] or counts[Severity.WARNING]
    parts: list[str | tuple[str, str]] = [
        (found or "no findings", "bold red" if failed else "bold yellow" if short else "bold green"),
        f" in {count_of(len(report.targets), 'target')}",
    ]
    if short:
        parts.append((f" ({', '.join(short)})", "bold yellow"))
    if report.findings:
        parts.append(f"; details: torchdoctor explain {report.findings[0].rule}")
    return parts
