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

import ast
from collections.abc import Iterator

from torchdoctor.records.batch import Mixing
from torchdoctor.records.common import Span
from torchdoctor.records.crash import Raised
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.fixes import Mend
from torchdoctor.rules import _intent, _mends, rule
from torchdoctor.rules.oversized_tensor import oversized
from torchdoctor.source import editing
from torchdoctor.source.code import calls_at, code_at
from torchdoctor.source.editing import mend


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
            mends=_by_torchs_words(raised, struck),
        )


def _by_torchs_words(raised: Raised, struck: Span | None) -> Iterator[Mend]:
    said = raised.text
    if "without overflow" in said:
        yield from _mends.lowest_mask_value(struck)
    elif {"f64", "f32"} <= {operand.dtype for operand in raised.operands}:
        yield from _mends.in_float32(raised.cause)
    elif "modified inplace" in said or "used in an in-place operation" in said:
        yield from _mends.out_of_place(raised.operation)
    elif raised.type in ("AttributeError", "TypeError"):
        yield from _on_packed_data(struck)
    for call in calls_at(raised.cause or struck):
        if raised.type == "NotImplementedError" and call.callee == "ModuleList" and len(call.operands) == 1:
            edits = editing.renamed(call, "Sequential"), editing.wrapped(call.operands[0], "*", "")
            yield from mend("use `nn.Sequential`", *edits)
        elif "view size is not compatible" in said and call.callee == "view":
            yield from mend("use `reshape`", editing.renamed(call, "reshape"))
        elif "requires grad" in said and call.callee == "numpy":
            yield from mend("detach it first", editing.renamed(call, "detach().numpy"))


def _on_packed_data(struck: Span | None) -> Iterator[Mend]:
    for code in (code for code in code_at(struck) if code.module.calls("pack_padded_sequence", "pack_sequence")):
        if (
            isinstance(code.node, ast.Attribute)
            and code.node.attr == "data"
            and (pair := code.assigned)
            and pair[0] == code
        ):
            packed = code.of(code.node.value).text
            edits = [editing.replaced(code, packed), editing.wrapped(pair[1], f"{packed}._replace(data=")]
        elif code.callee and code.node.args and (given := code.of(code.node.args[0])).path:
            edits = [editing.followed_by(given, ".data"), editing.wrapped(code, f"{given.path}._replace(data=")]
        else:
            continue
        yield from mend("apply it to the packed data, and make a new sequence of that", *edits)
