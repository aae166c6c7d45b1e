"""The result of a tensor's `.to()`, `.cuda()` or `.cpu()` is thrown away.

## Why it matters
A module moves in place, but a tensor's `.to()` returns a copy and leaves the tensor where it was. On a laptop both
devices are the CPU, so nothing shows. It is a note if the tensor never meets one on the other device.

## Example
    images.to(device)

## Instead
    images = images.to(device)
"""

import ast
from collections.abc import Iterator

from torchdoctor.records.common import Span
from torchdoctor.records.crash import Raised
from torchdoctor.records.device import Mismatch, Refusal
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.records.loop import DroppedMove
from torchdoctor.rules import _mends, _unregistered, rule
from torchdoctor.source.code import calls_at
from torchdoctor.source.editing import mend, wrapped


@rule(Family.DEVICE)
def dropped_move(evidence: Evidence) -> Iterator[Fault]:
    moves = {move.operation.at: move for move in evidence.of(DroppedMove)}
    struck = {
        **{seen.cause: Related(seen.operation.at, seen.detail) for seen in evidence.of(Refusal)},
        **{m.source.at: Related(m.operation.at, _unregistered.collision(m)) for m in evidence.of(Mismatch) if m.source},
    }
    has_raised = any("device" in raised.text for raised in evidence.of(Raised))  # as a real GPU does
    harmful = [move for at, move in moves.items() if at in struck or has_raised]
    if group := harmful or list(moves.values()):
        first, *others = group
        yield Fault(
            f"the result of `.{first.operation.name}()` is dropped, so the tensor never reaches {first.destination}",
            at=first.operation.at,
            label=f"makes a copy of {first.tensor}, which nothing keeps",
            related=(
                *filter(None, [struck.get(first.operation.at)]),
                *(Related(other.operation.at, "this result is dropped too") for other in others),
            ),
            help="assign it: `x = x.to(device)`",
            severity=Severity.ERROR if harmful else Severity.NOTE,
            mends=_assigned(list(moves)),
        )


def _assigned(places: list[Span | None]) -> Iterator[Mend]:
    calls = [call for at in places for call in calls_at(at)]
    edits = [_mends.assigning(call) for call in calls if isinstance(call.parent.node, ast.Expr)]
    for row in dict.fromkeys(call.parent for call in calls if isinstance(call.parent.node, ast.Tuple)):
        names = [moved.path for each in row.node.elts if (moved := row.of(each).receiver) and moved.path]
        if isinstance(row.parent.node, ast.Expr) and len(names) == len(row.node.elts):
            edits.append(wrapped(row, f"{', '.join(names)} = ", ""))
    return mend("assign the result", *edits, keeps=Keeps.LOSSES)
