"""SARIF 2.1.0, with all that GitHub's code scanning asks for beyond the schema."""

import json
import os
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote

from torchdoctor import __version__, rules
from torchdoctor.records.common import Span
from torchdoctor.records.fixes import Fix
from torchdoctor.records.plan import PlanReport
from torchdoctor.records.report import Finding, Report
from torchdoctor.reporters import hosted, wording
from torchdoctor.reporters.console import printable
from torchdoctor.source import notebooks, stored

SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
MAX_DESCRIPTION = 1024


def write(report: Report, stream: TextIO) -> None:
    names = list(dict.fromkeys(finding.rule for finding in report.findings))
    gaps = [
        {"level": "warning", "message": _message(wording.gap(target)), "locations": [_location(at)]}
        for target, at in wording.gaps(report)
    ]
    run = {
        "tool": {"driver": {"name": "torchdoctor", "version": __version__, "rules": [_rule(name) for name in names]}},
        # GitHub refuses a run that was not successful, findings and all. A gap is a notification, and the exit status.
        "invocations": [
            {"executionSuccessful": True, "exitCode": report.exit_status, "toolExecutionNotifications": gaps}
        ],
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding, names.index(finding.rule), report) for finding in report.findings],
    }
    print(json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2), file=stream)


def write_plans(plans: PlanReport, stream: TextIO) -> None:
    write(plans.report, stream)


def _rule(name: str) -> dict[str, Any]:
    rule = rules.named(name)
    page = _doubled(rule.page)
    return {
        "id": name,
        "shortDescription": {"text": _doubled(rule.summary)},
        "fullDescription": {"text": _doubled(rule.why or rule.summary)[:MAX_DESCRIPTION]},
        "help": {"text": page, "markdown": page},
        "properties": {"tags": [rule.family.value]},
    }


def _result(finding: Finding, rule_index: int, report: Report) -> dict[str, Any]:
    related = [(other.at, other.message) for other in finding.related if other.at]
    return {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": finding.severity.value,
        "message": _message(*wording.comment(finding, report)),
        "locations": [_location(finding.at)],
        "relatedLocations": [
            {"id": number, "message": _message(said), **_location(at)} for number, (at, said) in enumerate(related, 1)
        ],
        # GitHub reads the first, and may replace it with its own. The second follows the standard's naming.
        "partialFingerprints": {"primaryLocationLineHash": finding.fingerprint, "torchdoctor/v1": finding.fingerprint},
        "properties": {"target": finding.target, "devices": finding.devices},
        **({"fixes": [_fix(finding.fix)]} if finding.fix and _can_be_placed(finding.fix) else {}),
    }


def _can_be_placed(fix: Fix) -> bool:
    """A region counts in the file as it is stored, which for a notebook is JSON."""
    return bool(fix.edits) and not any(notebooks.is_notebook(edit.at.file) for edit in fix.edits)


def _fix(fix: Fix) -> dict[str, Any]:
    changes: dict[str, dict[str, Any]] = {}
    for edit in fix.edits:
        place = _location(edit.at)["physicalLocation"]
        change = changes.setdefault(edit.at.file, {"artifactLocation": place["artifactLocation"], "replacements": []})
        ending = "\r\n" if b"\r\n" in stored.original(edit.at.file) else "\n"
        content = {"text": edit.text.replace("\n", ending)}
        change["replacements"].append({"deletedRegion": place["region"], "insertedContent": content})
    return {"description": _message(*filter(None, [fix.message, fix.caution])), "artifactChanges": [*changes.values()]}


def _message(*lines: str) -> dict[str, str]:
    """Even in plain text, `[words](address)` is a link."""
    return {"text": _doubled("\n".join(map(printable, lines))).replace("](", "] (")}


def _doubled(text: str) -> str:
    """A single brace opens a placeholder."""
    return text.replace("{", "{{").replace("}", "}}")


def _location(at: Span) -> dict[str, Any]:
    place = hosted.place(at)
    region = {"startLine": place.line, "endLine": place.end_line}
    if place.column and place.end_column:
        region |= {"startColumn": place.column, "endColumn": place.end_column}
    is_outside = place.file.startswith("../") or os.path.isabs(place.file)
    uri = Path(at.file).absolute().as_uri() if is_outside else quote(os.fsencode(place.file))
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}
