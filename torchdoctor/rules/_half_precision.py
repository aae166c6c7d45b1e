"""How much a fault under autocast weighs, by who asked for that precision."""

from dataclasses import replace

from torchdoctor.records.fault import Fault, Severity
from torchdoctor.records.precision import Asker


def weighed(fault: Fault, dtype: str, asked_by: Asker) -> Fault:
    if asked_by == "user":
        return fault
    if asked_by == "file":
        severity, note = Severity.WARNING, f"seen with all of forward under autocast, since the file uses it in {dtype}"
    else:
        severity = Severity.NOTE
        note = f"only under autocast in {dtype}, which the code never asks for (--autocast {dtype} makes this count)"
    return replace(fault, severity=severity, notes=(*fault.notes, note))
