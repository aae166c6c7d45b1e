"""One page that needs nothing else: no script, no network. The templates escape every value."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TextIO

import jinja2

from torchdoctor import __version__, rules
from torchdoctor.records.batch import Spread
from torchdoctor.records.common import Span
from torchdoctor.records.plan import PlanReport
from torchdoctor.records.report import Finding, Report, TargetReport
from torchdoctor.records.structure import Branch, ModuleTree
from torchdoctor.records.units import format_size
from torchdoctor.reporters import charts, plan_text, plan_words, reasons, wording
from torchdoctor.reporters.console import printable
from torchdoctor.source import places
from torchdoctor.source.paths import shown

MAX_LINE = 2000


@dataclass
class _Node:
    branch: Branch
    children: list["_Node"] = field(default_factory=list)


def write(report: Report | PlanReport, stream: TextIO) -> None:
    print(_templates().get_template("page.html").render(_context(report)), file=stream)


write_plans = write


def fragment(report: Report | PlanReport) -> str:
    """For a notebook's cell. Its styles reach nothing outside it."""
    return _templates().get_template("report.html").render(_context(report))


def _context(result: Report | PlanReport) -> dict[str, Any]:
    if isinstance(result, Report):
        return {"report": result, "plans": None, "surveys": []}
    return {
        "report": result.report,
        "plans": result.deciding,
        "surveys": list(plan_words.surveys(result)) if result.is_survey else [],
    }


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchdoctor.reporters"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=format_size, shown=shown, place=places.file_and_line, commas="{:,}".format)
    environment.filters.update(words=reasons.words, joined=reasons.joined, no_spread=reasons.NO_SPREAD.get)
    environment.tests.update(spread=lambda value: isinstance(value, Spread))
    environment.globals.update(
        version=__version__,
        wording=wording,
        plan_words=plan_words,
        verdict=plan_text.verdict,
        step_chart=charts.step,
        series_of=_series_of,
        code_of=_code_of,
        nested=_nested,
        asdict=asdict,
        why=lambda name: rules.named(name).why,
    )
    return environment


def _series_of(target: TargetReport) -> list[charts.Chart]:
    drawn = []
    if target.run and (steps := target.run.steps):
        drawn += [
            charts.series("Loss", [step.loss for step in steps], "{:.4g}".format, "step"),
            charts.series("Gradient norm", [step.gradient_norm for step in steps], "{:.4g}".format, "step"),
            charts.series("Tensors after each step", [step.size for step in steps], format_size, "step"),
        ]
    elif iterations := target.iterations:
        drawn += [
            charts.series("Tensors after each iteration", iterations.tensor_bytes, format_size, "iteration"),
            charts.series("Process after each iteration", iterations.process_bytes, format_size, "iteration"),
        ]
    return [chart for chart in drawn if chart]


def _code_of(finding: Finding) -> Sequence[tuple[int, str, str, str]]:
    """For each line: its number, and what comes before, in and after the marked part."""
    at, rows = finding.at, []
    for number, row in enumerate(finding.excerpt.lines, finding.excerpt.first_line) if finding.excerpt else ():
        start = at.column - 1 if number == at.line else len(row) - len(row.lstrip())
        end = at.end_column - 1 if number == at.end_line else len(row)
        before, marked, after = (part.replace("\t", "    ") for part in (row[:start], row[start:end], row[end:]))
        line = places.cell_and_line(Span(at.file, number))[1]
        rows.append((line, before[-MAX_LINE:], marked[:MAX_LINE], after[:MAX_LINE]))
    return rows


def _nested(tree: ModuleTree) -> list[_Node]:
    roots: list[_Node] = []
    trail: list[_Node] = []
    for node in map(_Node, tree.branches):
        del trail[node.branch.depth :]
        (trail[-1].children if trail else roots).append(node)
        trail.append(node)
    return roots
