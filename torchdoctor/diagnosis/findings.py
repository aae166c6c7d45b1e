"""Run the rules on each device, fold what they say into one finding for each cause, and weigh it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torchdoctor import rules
from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Fault, Related, Severity
from torchdoctor.records.progress import Given, Guessing, Mentioned
from torchdoctor.records.report import Finding
from torchdoctor.source import reading

MAX_RELATED = 3


def of(evidence: Evidence, only: str | None = None) -> Iterator[Finding]:
    target = evidence.target
    on_device = {device: evidence.on(device) for device in evidence.options.devices}
    for rule in [rules.named(only)] if only else rules.every():
        causes: dict[Span, list[tuple[str, Fault]]] = defaultdict(list)
        sound = evidence.without(rule.rests_on) if rule.rests_on else evidence
        for device, seen in on_device.items():
            seen = seen if sound is evidence else sound.on(device)
            for fault in map(_with_intent, rule.check(seen)):
                causes[reading.completed(fault.at or target.at or Span(target.file, 1))].append((device, fault))
        for at, observed in causes.items():
            devices = tuple(dict.fromkeys(device for device, _ in observed))
            fault = min((fault for _, fault in observed), key=lambda fault: (fault.severity.rank, -len(fault.related)))
            severity, assumptions = _weigh(fault, devices, evidence)
            yield Finding(
                rule=rule.name,
                family=rule.family,
                severity=severity,
                message=fault.message,
                help=fault.help,
                target=evidence.name,
                devices=devices,
                at=at,
                label=fault.label,
                notes=(*fault.notes, *assumptions),
                related=_elsewhere(fault, at),
                excerpt=reading.excerpt(at),
                grid=fault.grid,
                mends=() if severity is Severity.NOTE else tuple(dict.fromkeys(fault.mends)),
            )


def _with_intent(fault: Fault) -> Fault:
    if not fault.meant:
        return fault
    return replace(fault, severity=Severity.NOTE, notes=(*fault.notes, f"this may be meant: {fault.meant}"))


def _weigh(fault: Fault, devices: tuple[str, ...], evidence: Evidence) -> tuple[Severity, tuple[str, ...]]:
    """An error is seen with the user's own inputs, on a device that they use. Each assumption is stated."""
    wanted = {"cpu", *(device for mentioned in evidence.of(Mentioned) for device in mentioned.devices)}
    if not evidence.options.devices_chosen and wanted.isdisjoint(devices):
        if devices == ("mps",):
            return Severity.NOTE, ("only on mps, which the code never names (--device mps makes this count)",)
        if fault.severity is Severity.ERROR:
            return Severity.WARNING, (f"only on {' and '.join(devices)}, which the code never names",)
    guessed = evidence.first(Guessing) or any(given.source == "guess" for given in evidence.of(Given))
    if guessed and fault.severity is Severity.ERROR and not fault.for_any_input:
        return Severity.WARNING, ("seen with guessed arguments or inputs",)
    return fault.severity, ()


def _elsewhere(fault: Fault, at: Span) -> tuple[Related, ...]:
    places = {(at.file, at.line)}
    kept = []
    for related in fault.related:
        if related.at and (related.at.file, related.at.line) not in places:
            places.add((related.at.file, related.at.line))
            kept.append(related)
    return tuple(kept[:MAX_RELATED])
