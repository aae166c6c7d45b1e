"""GitHub Actions: the text report in the log, an annotation on each guilty line, and the job's summary."""

import contextlib
import io
import os
import secrets
from collections.abc import Iterator
from typing import Any, TextIO

from torchdoctor.records.common import Span, UsageError
from torchdoctor.records.fault import Severity
from torchdoctor.records.plan import PlanReport
from torchdoctor.records.report import Report
from torchdoctor.records.units import MIB
from torchdoctor.reporters import hosted, wording
from torchdoctor.reporters.console import printable
from torchdoctor.reporters.formats import markdown, text

MAX_SUMMARY_BYTES = MIB  # GitHub drops a longer one whole
_LEVELS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.NOTE: "notice"}
_CUT_SHORT = b"\n\nCut short at GitHub's limit: the step's log has it all.\n"


@contextlib.contextmanager
def shield(stream: TextIO) -> Iterator[None]:
    """The runner obeys `::command::` at the start of a line and `##[command]` anywhere in one, except in here."""
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", file=stream, flush=True)
    try:
        yield
    finally:
        print(f"\n::{token}::", file=stream, flush=True)


def write(report: Report, stream: TextIO) -> None:
    with shield(stream):
        text.write(report, stream)
    _annotate(report, stream)
    _summarise(markdown.write, report)


def write_plans(plans: PlanReport, stream: TextIO) -> None:
    with shield(stream):
        text.write_plans(plans, stream)
    _annotate(plans.report, stream)
    _summarise(markdown.write_plans, plans)


def _annotate(report: Report, stream: TextIO) -> None:
    """The gravest come first, as GitHub shows only ten of each level."""
    for finding in report.findings:
        lines = wording.comment(finding, report)
        print(_command(_LEVELS[finding.severity], finding.at, f"torchdoctor: {finding.rule}", lines), file=stream)
    for target, at in wording.gaps(report):
        level = "notice" if target.gap_in_baseline else "error" if report.exit_status == 2 else "warning"
        print(_command(level, at, "torchdoctor: incomplete check", [wording.gap(target)]), file=stream)
    if not report.targets:
        print(f"::error title=torchdoctor::{wording.conclusion(report)}", file=stream)


def _command(level: str, at: Span, title: str, lines: list[str]) -> str:
    at = hosted.place(at)
    properties = {"file": at.file, "line": at.line, "endLine": at.end_line}
    if at.column and at.end_line == at.line:  # GitHub refuses columns on several lines
        properties |= {"col": at.column, "endColumn": max(at.end_column - 1, at.column)}
    spelt = ",".join(f"{name}={_property(str(value))}" for name, value in {**properties, "title": title}.items())
    return f"::{level} {spelt}::" + "%0A".join(printable(line).replace("%", "%25") for line in lines)


def _property(value: str) -> str:
    value = value.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    return printable(value).replace(":", "%3A").replace(",", "%2C")


def _summarise(write: Any, report: Report | PlanReport) -> None:
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    write(report, page := io.StringIO())
    content = f"{page.getvalue()}\n".encode()
    try:
        with open(path, "ab") as summary:
            room = MAX_SUMMARY_BYTES - summary.tell()  # an earlier command of this step may have written some
            if len(content) > room:
                content = content[: max(room - len(_CUT_SHORT), 0)].rpartition(b"\n\n")[0] + _CUT_SHORT
            summary.write(content if len(content) <= room else b"")
    except OSError as error:
        raise UsageError(f"cannot write the job summary to {path}: {error.strerror}") from None
