"""What every format says in the same words. All of it is plain text, for each format to escape in its own way."""

import os
import re
from collections import Counter
from collections.abc import Iterator

from torchdoctor.records.common import Span
from torchdoctor.records.fault import Severity
from torchdoctor.records.fixes import Fix
from torchdoctor.records.proofs import QUALITIES, Grid
from torchdoctor.records.report import Finding, Report, TargetReport
from torchdoctor.records.units import count_of
from torchdoctor.reporters import reasons
from torchdoctor.source import places
from torchdoctor.source.paths import shown

_GAPS = {"partial": "only partly checked", "not_checked": "not checked"}
_CODE = re.compile(r"`([^`]+)`")


def notes(finding: Finding, report: Report) -> list[str]:
    related = (f"{_place(other.at, finding.at)}: {other.message}" for other in finding.related if other.at)
    return [*related, *finding.notes, *_where_seen(finding, report)]


def _place(at: Span, cause: Span) -> str:
    return places.line(at) if at.file == cause.file else places.file_and_line(at)


def _where_seen(finding: Finding, report: Report) -> list[str]:
    """Nothing for a fault that the CPU shows too."""
    if "cpu" in finding.devices or finding.rule == "unused-suppression":
        return []
    simulated = {verdict.device for target in report.targets for verdict in target.verdicts if verdict.simulated}
    return ["seen on " + " and ".join(f"simulated {d}" if d in simulated else d for d in finding.devices)]


def comment(finding: Finding, report: Report) -> list[str]:
    """The lines of a comment on the guilty line, where the code is already in view."""
    in_cell = f"{places.line(finding.at)}: " if places.cell_and_line(finding.at)[0] else ""
    headline = f"{in_cell}{finding.message}" + (f": {finding.label}" if finding.label else "")
    return [headline, *(f"note: {note}" for note in notes(finding, report)), f"help: {finding.help}"]


def title(target: TargetReport) -> tuple[str, str]:
    """A model's name and its file. A script, or a file that gave no model, has only the one."""
    file = shown(target.file)
    return (file, "") if target.name == os.path.basename(file) else (target.name, file)


def gap(target: TargetReport) -> str:
    excused = " (as in the baseline)" if target.gap_in_baseline else ""
    return f"`{target.name}` was {_GAPS[target.status]}{excused}: {reasons.joined(target.reasons)}"


def gaps(report: Report) -> Iterator[tuple[TargetReport, Span]]:
    """Each target that was not wholly checked, and where to say so."""
    return ((t, t.at or Span(t.file, 1)) for t in report.targets if t.status != "checked")


def standing(target: TargetReport) -> tuple[str, str]:
    """A few words, and their outcome: passed, failed or incomplete."""
    failed = dict.fromkeys(rule for verdict in target.verdicts for rule in verdict.rules)
    failed |= dict.fromkeys(["memory-growth"] * target.outgrown)
    status = [] if target.status == "checked" else [target.status.replace("_", " ")]
    return ", ".join([*failed, *status]) or "passed", "failed" if failed else "incomplete" if status else "passed"


def tally(report: Report) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    found = ", ".join(count_of(counts[severity], severity.value) for severity in Severity if counts[severity])
    return found or ("no new findings" if report.hidden.baselined else "no findings")


def shortfall(report: Report) -> str:
    statuses = Counter(target.status for target in report.targets)
    return ", ".join(f"{statuses[status]} {words}" for status, words in _GAPS.items() if statuses[status])  # type: ignore[index]


def outcome(report: Report) -> str:
    if any(finding.severity is not Severity.NOTE for finding in report.findings):
        return "failed"
    return "incomplete" if shortfall(report) or not report.targets else "passed"


def conclusion(report: Report) -> str:
    if not report.targets:
        return "nothing to check: no model was found"
    short = shortfall(report)
    return f"{tally(report)} in {count_of(len(report.targets), 'target')}" + (f" ({short})" if short else "")


def left_out(report: Report) -> list[str]:
    """What the comments and the baseline keep out of the report."""
    hidden, said = report.hidden, []
    if hidden.suppressed:
        said.append(f"{count_of(len(hidden.suppressed), 'finding')} suppressed by comments")
    if hidden.baseline:
        file, gaps = shown(hidden.baseline), sum(target.gap_in_baseline for target in report.targets)
        counts = (len(hidden.baselined), "finding"), (gaps, "incomplete check")
        accepts = " and ".join(count_of(number, noun) for number, noun in counts if number)
        if hidden.updated:
            said.append(f"wrote {file}" + (f", which accepts {accepts}" if accepts else ""))
        elif accepts:
            said.append(f"{file} accepts {accepts} (--no-baseline shows everything)")
        if hidden.fixed:
            said.append(f"{count_of(hidden.fixed, 'finding')} in {file} no longer seen (--update-baseline tidies it)")
    return said


def prose_and_code(sentence: str) -> Iterator[tuple[str, bool]]:
    """A sentence's parts, each with whether it stood in backticks."""
    return ((part, bool(number % 2)) for number, part in enumerate(_CODE.split(sentence)) if part)


def proved(target: TargetReport) -> list[str]:
    """A line for each model of which something was proved."""
    models = dict.fromkeys(proof.model for proof in target.proved)
    lines = {
        model: "; ".join(QUALITIES[p.quality].words for p in target.proved if p.model == model) for model in models
    }
    return [f"`{model}`: {line}" if target.run and model else line for model, line in lines.items()]


def grid_title(grid: Grid) -> str:
    return f"which steps of `{grid.source}` (across) change which steps of the output (down)"


def fix_notes(fix: Fix) -> list[tuple[str, str]]:
    """Each with its heading."""
    if not fix.verified:
        return [("no fix", fix.message)]
    return [("fix", f"{fix.message} ({fix.proof})"), *[("caution", fix.caution)] * bool(fix.caution)]


def mending(report: Report) -> str | None:
    """What `--fix` has done, or could do."""
    if report.fixing == "fix":
        files = dict.fromkeys(shown(edit.at.file) for f in report.fixed if f.fix for edit in f.fix.edits)
        return (
            f"fixed {count_of(len(report.fixed), 'finding')} in {', '.join(files)}" if files else "nothing was changed"
        )
    if report.fixing:
        verified = sum(bool(finding.fix and finding.fix.verified) for finding in report.findings)
        return f"--fix would apply {count_of(verified, 'verified mend')}" if verified else "no mend was verified"
    count = sum(bool(finding.mends) for finding in report.findings)
    return f"--fix has a mend to try for {count_of(count, 'finding')}; --diff shows it first" if count else None
