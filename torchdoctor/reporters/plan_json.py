"""Plans for programs. Fields may be added, but none is renamed or removed."""

import json
from dataclasses import asdict
from typing import Any, TextIO

from torchdoctor.records.common import Span
from torchdoctor.records.plan import Memory, Plan, PlanReport, Request
from torchdoctor.reporters import reasons, stand_ins
from torchdoctor.source.paths import shown

SCHEMA_VERSION = 1
MAX_SHARES = 50


def write(report: PlanReport, stream: TextIO, **more: Any) -> None:
    document = {"schema_version": SCHEMA_VERSION, "command": "memplan", "plans": [_plan(p) for p in report.plans]}
    print(json.dumps(document | more, indent=2), file=stream)


def _plan(plan: Plan) -> dict[str, Any]:
    memory, budget, host, time = plan.memory, plan.budget, plan.host, plan.time
    return {
        "target": plan.target,
        "file": plan.file and shown(plan.file),
        "device": plan.device,
        "reason": reasons.joined([plan.reason, plan.unaccepted]),
        "stand_ins": stand_ins.fields(plan.stand_ins),
        "given": [{"what": given.what, "values": given.values, "source": given.source} for given in plan.given],
        "inputs": plan.inputs,
        "batch": plan.batch,
        "parameters": plan.parameters,
        "parameter_bytes": plan.parameter_bytes,
        "peak_allocated_bytes": memory and memory.allocated,
        "peak_reserved_bytes": memory and memory.reserved,
        "context_bytes": memory and memory.breakdown.context,
        "gpu": budget and budget.name,
        "budget_bytes": budget and budget.memory,
        "fits": plan.fits,
        "short_by_bytes": plan.short_by,
        "runs_out": _request(plan.runs_out),
        "max_batch": plan.max_batch,
        "max_context": plan.max_context,
        "step_seconds": time and time.seconds,
        "bound_by": time and time.bound,
        "samples_per_second": time and time.samples_per_second,
        "tokens_per_second": time and time.tokens_per_second,
        "epoch_seconds": time and time.epoch_seconds,
        "remedies": [
            {
                "change": r.title,
                "flags": r.flags,
                "code": r.code,
                "needed_bytes": r.needed,
                "by_formula": r.by_formula,
                "saved_bytes": r.saves,
                "time_ratio": r.time_ratio,
            }
            for r in plan.remedies
        ],
        "not_enough": plan.tried,
        "smallest_cards": [card.name for card in plan.cards],
        "host": host and {"needed_bytes": host.needed, "memory_bytes": host.available},
        "confidence": memory and plan.confidence,
        "assumptions": [reasons.words(assumption) for assumption in plan.assumptions],
        **_details(memory),
    }


def _details(memory: Memory | None) -> dict[str, Any]:
    if memory is None:
        return {"breakdown": None, "peak": None, "modules": [], "lines": [], "timeline": []}
    return {
        "breakdown": {f"{name}_bytes": size for name, size in asdict(memory.breakdown).items()},
        "peak": _request(memory.peak),
        "modules": [
            {"name": share.path, "class": share.kind, "bytes": share.size, "activation_bytes": share.activations}
            for share in memory.modules[:MAX_SHARES]
        ],
        "lines": [{**_place(s.at), "bytes": s.size, "tensors": s.tensors} for s in memory.lines[:MAX_SHARES]],
        "timeline": [
            {"phase": moment.phase, "allocated_bytes": moment.allocated, "reserved_bytes": moment.reserved}
            for moment in memory.timeline
        ],
    }


def _request(request: Request | None) -> dict[str, Any] | None:
    if request is None:
        return None
    operation = request.operation
    return {
        **_place(operation.at),
        "operation": operation.name,
        "module": operation.layer and operation.layer.path,
        "phase": request.phase,
        "step": request.step,
        "requested_bytes": request.size,
    }


def _place(at: Span | None) -> dict[str, Any]:
    return {"file": at and shown(at.file), "line": at and at.line}
