"""JUnit XML: a case for each finding and each gap, and a passing one for each target that has neither.

Cases fail when the command does: a failure goes with exit status 1, and an error with 2.
"""

from collections import Counter
from collections.abc import Iterator
from typing import TextIO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from torchdoctor.records.common import Span
from torchdoctor.records.plan import PlanReport
from torchdoctor.records.report import Report
from torchdoctor.reporters import hosted, wording
from torchdoctor.reporters.console import printable
from torchdoctor.reporters.formats import text
from torchdoctor.source import places


def write(report: Report, stream: TextIO) -> None:
    cases = list(_cases(report))
    names: Counter[tuple[str | None, ...]] = Counter()
    for case in cases:  # GitLab drops a case whose name it has seen
        names[key := (case.get("classname"), case.get("name"))] += 1
        if names[key] > 1:
            case.set("name", f"{key[1]} ({names[key]})")
    outcomes = Counter(child.tag for case in cases for child in case)
    totals = {"tests": len(cases), "failures": outcomes["failure"], "errors": outcomes["error"]}
    counts = {name: str(count) for name, count in totals.items()}
    suites = Element("testsuites", counts, name="torchdoctor")
    suite = SubElement(suites, "testsuite", counts, name=f"torchdoctor {report.command}")
    suite.set("skipped", str(outcomes["skipped"]))
    suite.extend(cases)
    ElementTree.indent(suites)
    print('<?xml version="1.0" encoding="UTF-8"?>', ElementTree.tostring(suites, "unicode"), sep="\n", file=stream)


def write_plans(plans: PlanReport, stream: TextIO) -> None:
    write(plans.report, stream)


def _cases(report: Report) -> Iterator[Element]:
    failing = [finding for finding in report.findings if finding.severity.rank <= report.fail_on.rank]
    for finding in report.findings:
        case = _case(finding.target, f"{finding.rule} at {places.line(finding.at)}", finding.at)
        if finding.severity.rank <= report.fail_on.rank:
            said = SubElement(case, "failure", message=printable(finding.message), type=finding.rule)
        else:
            said = SubElement(case, "system-out")
        said.text = text.plain(finding, report)
        yield case
    for target, at in wording.gaps(report):
        case, reason = _case(target.name, "wholly checked", at), printable(wording.gap(target))
        is_why = report.exit_status == 2 and not target.gap_in_baseline
        SubElement(case, "error" if is_why else "skipped", message=reason).text = reason
        yield case
    names, rules = {finding.target for finding in failing}, {finding.rule for finding in failing}
    for target in report.targets:
        its_own = {rule for verdict in target.verdicts for rule in verdict.rules}  # a shared block is reported once
        if target.status == "checked" and not rules & its_own and target.name not in names:
            yield _case(target.name, report.command, target.at or Span(target.file, 1))
    if not report.targets:  # Jenkins takes an empty report for a broken one
        case = Element("testcase", classname="torchdoctor", name=report.command)
        SubElement(case, "error", message=wording.conclusion(report)).text = wording.conclusion(report)
        yield case


def _case(target: str, name: str, at: Span) -> Element:
    at = hosted.place(at)
    # Jenkins splits the class from its package at the last dot.
    classname = f"{at.file.removesuffix('.py').replace('/', '.').lstrip('.')}.{target.replace('.', '_')}"
    return Element("testcase", classname=printable(classname), name=name, file=printable(at.file), line=str(at.line))
