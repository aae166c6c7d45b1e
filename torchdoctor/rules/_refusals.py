"""Faults for what a device refuses and the CPU accepts."""

from collections.abc import Iterator

from torchdoctor.records.device import Refusal, RefusalKind
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Fault, Related, Severity


def faults(evidence: Evidence, kind: RefusalKind, severity: Severity = Severity.ERROR) -> Iterator[Fault]:
    for refusal in evidence.of(Refusal):
        if refusal.kind == kind:
            operation = refusal.operation
            built = operation.layer.built if operation.layer and operation.layer.builtin else None
            yield Fault(
                refusal.detail,
                at=operation.at or built,
                label=f"`{operation.title}` fails here",
                related=(
                    Related(refusal.cause, "the tensor comes from here"),
                    Related(built, "the layer is built here"),
                ),
                help=refusal.remedy,
                severity=severity,
                for_any_input=refusal.cause is None and kind != "missing-kernel",
            )
