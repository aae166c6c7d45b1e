"""The model raises an exception.

## Why it matters
The finding points at the cause, such as the layer that was built for another size, and gives the shapes and dtypes
that met. With guessed inputs it is reported only if no input could avoid it.

## Example
    self.blocks = nn.ModuleList(blocks)
    x = self.blocks(x)

## Instead
    self.blocks = nn.Sequential(*blocks)
    x = self.blocks(x)
"""

from collections.abc import Iterator

from torchdoctor.records.batch import Mixing
from torchdoctor.records.crash import Raised
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.rules import _intent, rule
from torchdoctor.rules.oversized_tensor import oversized


@rule(Family.CRASH)
def exception(evidence: Evidence) -> Iterator[Fault]:
    for raised in evidence.of(Raised):
        if raised.type == "Unmappable" and oversized(evidence):
            continue
        if raised.on_nan and any(not _intent.of_mixing(seen, evidence) for seen in evidence.of(Mixing)):
            continue  # the script has noticed one sample's NaN in the others
        struck = raised.frames[0] if raised.frames else raised.operation.at if raised.operation else None
        notes = [f"{raised.type}: {raised.text}"] if raised.detail else []
        if raised.operation and raised.operands:
            given = ", ".join(f"{operand.name} {operand}".strip() for operand in raised.operands)
            notes.append(f"`{raised.operation.title}` was given {given}")
        sources = (
            Related(o.made.at, f"{o} comes from `{o.made.title}`") for o in raised.operands if o.made and not o.name
        )
        yield Fault(
            raised.detail or f"{raised.type}: {raised.text}".rstrip(": "),
            at=raised.cause or struck,
            label="" if raised.cause and raised.cause != struck else f"raised in {raised.during}",
            notes=tuple(notes),
            related=(
                Related(struck, f"it fails here, in {raised.during}"),
                *sources,
                *(Related(frame, "called from here") for frame in raised.frames[1:]),
            ),
            help=raised.remedy or "mend this line, then check again: the other probes need it to run",
        )
