"""Markdown, for a pull request's comment or a job's summary."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TextIO

from torchdoctor.records.plan import Plan, PlanReport
from torchdoctor.records.report import Finding, Report, TargetReport
from torchdoctor.records.units import format_size
from torchdoctor.reporters import plan_text, plan_words, reasons, wording
from torchdoctor.reporters.console import printable
from torchdoctor.reporters.formats import text
from torchdoctor.source import places

TOP = 5
# Escapes do not stop GitHub from linking an address, a @name or a #number, or from drawing an :emoji:. Code does.
_LINKED = re.compile(r"@\w|#\d|://|www\.|:\w+:")
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$]")


def write(report: Report, stream: TextIO) -> None:
    blocks = [f"## torchdoctor {report.command}: {wording.conclusion(report)}"]
    if report.targets:
        blocks.append(_table(("Target", "Result", "Devices", "Parameters", "Peak memory"), map(_row, report.targets)))
    blocks += [f"**Incomplete:** {_prose(wording.gap(target))}" for target, _ in wording.gaps(report)]
    blocks += _findings(report)
    print("\n\n".join(blocks), file=stream)


def write_plans(plans: PlanReport, stream: TextIO) -> None:
    blocks = ["## torchdoctor memplan" + ("" if plans.plans else ": no model was found")]
    blocks += [block for plan in plans.deciding for block in _plan(plan)]
    blocks += (
        [_table(plan_words.CARD_HEADINGS, iter(rows)) for _, rows in plan_words.surveys(plans)]
        if plans.is_survey
        else []
    )
    blocks += _findings(plans.report)
    print("\n\n".join(blocks), file=stream)


def _row(target: TargetReport) -> Sequence[str]:
    devices = (f"{v.device}{' (simulated)' if v.simulated else ''} {v.outcome}" for v in target.verdicts)
    peak = format_size(target.peak_bytes) if target.peak_bytes is not None else ""
    if target.growth is not None:
        peak += f" (tensors {target.growth:+.1%})"
    if peak and any(given.source == "guess" for given in target.given):
        peak += ", with guessed sizes"
    return (
        _cell(":".join(filter(None, wording.title(target)[::-1]))),
        wording.standing(target)[0],
        ", ".join(devices),
        f"{target.parameters.count:,}" if target.parameters else "",
        peak,
    )


def _findings(report: Report) -> Iterator[str]:
    if stand_ins := [each for target in report.targets for each in target.stand_ins]:
        rows = ((_cell(s.what), _cell(s.gave), _cell(places.file_and_line(s.at)) if s.at else "") for s in stand_ins)
        yield _table(("Missing", "Stand-in", "Read at"), rows)
    for finding in report.fixed:
        yield f"### fixed `{finding.rule}`: {_prose(finding.message)}"
        yield _code(places.file_and_line(finding.at))
        yield from _fix(finding)
    for finding in report.findings:
        yield from _finding(finding, report)
    yield from (f"*{_prose(said)}*" for said in wording.left_out(report))


def _finding(finding: Finding, report: Report) -> Iterator[str]:
    yield f"### {finding.severity.value} `{finding.rule}`: {_prose(finding.message)}"
    yield _code(places.file_and_line(finding.at))
    if rows := text.excerpt_rows(finding):
        yield _fenced([row.plain for row in rows])
    notes = [f"- {'note: ' + _prose(note)}" for note in wording.notes(finding, report)]
    yield "\n".join([*notes, f"- **help:** {_prose(finding.help)}"])
    yield from _fix(finding)


def _fix(finding: Finding) -> Iterator[str]:
    if fix := finding.fix:
        yield from (f"**{heading.capitalize()}:** {_prose(said)}" for heading, said in wording.fix_notes(fix))
        yield from [_fenced([printable(row.expandtabs(4)) for row in fix.patch], "diff")] * fix.verified


def _plan(plan: Plan) -> Iterator[str]:
    yield f"### {_code(plan.target)} {_prose(plan_text.verdict(plan)[0])}"
    if plan.memory is None:
        return
    facts = [f"{plan.parameters or 0:,} parameters", f"inputs: {', '.join(map(_code, plan.inputs)) or 'none'}"]
    facts += [f"largest batch that fits: {plan.max_batch:,}"] if plan.max_batch is not None else []
    more = {"longest context": plan_words.context, "time": plan_words.time, "host RAM": plan_words.host}
    facts += [f"{name}: {said}" for name, words in more.items() if (said := words(plan))]
    facts += [f"fits on: {', '.join(str(card.name) for card in plan.cards)}"] if plan.cards else []
    yield "\n".join(f"- {fact}" for fact in (*facts, f"confidence: {plan.confidence}"))
    parts = asdict(plan.memory.breakdown).items()
    yield _table(("At the peak", "Size"), ((name.replace("_", " "), format_size(size)) for name, size in parts))
    if shares := plan.memory.modules[:TOP]:
        yield _table(("Module", "Size"), ((_cell(s.path or plan.target), format_size(s.size)) for s in shares))
    if plan.remedies:
        rows = ((_prose(r.title), format_size(r.needed), plan_words.trade(r), _cell(r.flags)) for r in plan.remedies)
        yield _table(("Would fit with", "Needs", "Trade", "Flags"), rows)
    yield "\n".join(f"- assumes: {_prose(reasons.words(assumption))}" for assumption in plan.assumptions)


def _table(headings: Sequence[str], rows: Iterator[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def _prose(sentence: str) -> str:
    parts = wording.prose_and_code(sentence)
    return "".join(_code(part) if is_code else re.sub(r"[^ ]+", _word, part) for part, is_code in parts)


def _word(match: re.Match[str]) -> str:
    return f" {_code(match[0])} " if _LINKED.search(match[0]) else _MARKUP.sub(r"\\\g<0>", printable(match[0]))


def _ticks(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def _code(raw: str) -> str:
    ticks = _ticks(raw, 1)
    padding = " " * (len(ticks) > 1)
    return f"{ticks}{padding}{printable(raw)}{padding}{ticks}"


def _cell(raw: str) -> str:
    """A bar ends a cell even inside code."""
    return _code(raw).replace("|", "\\|")


def _fenced(rows: list[str], language: str = "text") -> str:
    fence = _ticks("".join(rows), 3)
    return "\n".join([fence + language, *rows, fence])
