"""The report for programs. Fields may be added, but none is renamed or removed."""

import json
from dataclasses import asdict
from typing import Any, TextIO

from torchdoctor.records.batch import Spread
from torchdoctor.records.common import Span
from torchdoctor.records.fixes import Edit
from torchdoctor.records.plan import PlanReport
from torchdoctor.records.report import Finding, Report, TargetReport
from torchdoctor.reporters import plan_json, reasons, run_summary, stand_ins
from torchdoctor.source import notebooks, places, rewriting, stored
from torchdoctor.source.paths import shown

SCHEMA_VERSION = 1


def write(report: Report, stream: TextIO) -> None:
    document = {
        "schema_version": SCHEMA_VERSION,
        "command": report.command,
        "targets": [_target(target) for target in report.targets],
        "findings": [_with_fix(finding) if report.fixing else _finding(finding) for finding in report.findings],
        **({"fixed": [_with_fix(finding) for finding in report.fixed]} if report.fixing == "fix" else {}),
        "suppressed": len(report.hidden.suppressed),
        "baselined": len(report.hidden.baselined),
        "exit_status": report.exit_status,
    }
    print(json.dumps(document, indent=2), file=stream)


def write_plans(plans: PlanReport, stream: TextIO) -> None:
    findings = [_finding(finding) for finding in plans.report.findings]
    plan_json.write(plans, stream, findings=findings, exit_status=plans.exit_status)


def _target(target: TargetReport) -> dict[str, Any]:
    parameters, iterations, spread = target.parameters, target.iterations, target.spread
    return {
        "name": target.name,
        "file": shown(target.file),
        "status": target.status,
        "reason": reasons.joined(target.reasons),
        "given": [{"what": given.what, "values": given.values, "source": given.source} for given in target.given],
        "parameters": parameters and parameters.count,
        "parameter_bytes": parameters and parameters.size,
        "peak_bytes": target.peak_bytes,
        "growth": target.growth,
        "iterations": iterations
        and {"tensor_bytes": iterations.tensor_bytes, "process_bytes": iterations.process_bytes},
        "devices": [
            {"device": verdict.device, "simulated": verdict.simulated, "outcome": verdict.outcome}
            for verdict in target.verdicts
        ],
        "nan_spread": {"planted": spread.planted, "reached": spread.reached} if isinstance(spread, Spread) else None,
        "proved": list(dict.fromkeys(proof.quality for proof in target.proved)),
        "stand_ins": stand_ins.fields(target.stand_ins),
        "notes": [reasons.words(remark) for remark in target.remarks],
        **({"run": run_summary.fields(target.run)} if target.run else {}),
    }


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "family": finding.family.value,
        "severity": finding.severity.value,
        "message": finding.message,
        "label": finding.label,
        "notes": finding.notes,
        "help": finding.help,
        "target": finding.target,
        "devices": finding.devices,
        "fingerprint": finding.fingerprint,
        **_place(finding.at),
        "column": finding.at.column,
        "end_line": places.cell_and_line(Span(finding.at.file, finding.at.end_line))[1],
        "end_column": finding.at.end_column,
        **({"grid": {"input": finding.grid.source, "reached": finding.grid.reached}} if finding.grid else {}),
        "related": [{**_place(related.at), "message": related.message} for related in finding.related if related.at],
    }


def _with_fix(finding: Finding) -> dict[str, Any]:
    fields = finding.fix and {
        "verified": finding.fix.verified,
        "message": finding.fix.message,
        "caution": finding.fix.caution or None,
        "edits": [_edit(edit) for edit in finding.fix.edits],
    }
    return _finding(finding) | {"fix": fields}


def _edit(edit: Edit) -> dict[str, Any]:
    cell = None
    if notebooks.is_notebook(edit.at.file):
        ((cell, edit),) = rewriting.in_cells(stored.original(edit.at.file), [edit])
    return asdict(edit.at) | {"file": shown(edit.at.file), **({"cell": cell} if cell else {}), "text": edit.text}


def _place(at: Span) -> dict[str, Any]:
    cell, line = places.cell_and_line(at)
    return {"file": shown(at.file), **({"cell": cell} if cell else {}), "line": line}
