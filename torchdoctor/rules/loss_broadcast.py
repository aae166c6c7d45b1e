"""A loss compares a column of N with a row of N, so it averages all N × N pairs.

## Why it matters
Every prediction is compared with every target, and the best that the model can do is to predict the mean. torch warns
of this in its own losses, and says nothing of one that is written by hand. Pairs that the code asks for, by adding an
axis just there, are not reported.

## Example
    loss = ((model(x) - y) ** 2).mean()  # [N, 1] against [N]

## Instead
    loss = ((model(x).squeeze(1) - y) ** 2).mean()
"""

import ast
from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.fixes import Mend
from torchdoctor.records.loop import Broadcast
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.rules import _wording, rule
from torchdoctor.source import editing
from torchdoctor.source.code import code_at
from torchdoctor.source.editing import mend


@rule(Family.BATCH, rests_on=MadeUp.AXES)
def loss_broadcast(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(Broadcast):
        first, second = seen.operands
        sources = (place for o in seen.operands for place in _wording.at(o.made, f"{o} comes from {{}}"))
        yield Fault(
            f"`{seen.operation.title}` broadcasts {first} against {second}",
            at=seen.operation.at,
            label=f"every sample meets every other: {' × '.join(map(str, seen.shape))} values",
            related=(*_wording.at(seen.reduced, "{} takes them all as one"), *sources),
            help="give both the same shape, with `.squeeze(-1)` on one or `.unsqueeze(-1)` on the other",
            mends=_same_shape(seen),
        )


def _same_shape(seen: Broadcast) -> Iterator[Mend]:
    """The column loses its last axis; or, where what follows needs a column, the other gains one."""
    shapes = [operand.shape for operand in seen.operands]
    column = shapes.index(max(shapes, key=len))
    for code in code_at(seen.operation.at) if shapes[column] == (*shapes[1 - column], 1) else ():
        nodes = (
            [code.node.left, code.node.right] if isinstance(code.node, ast.BinOp) else getattr(code.node, "args", [])
        )
        if len(nodes) >= 2:
            if (made := code.of(nodes[column])).callee in ("unsqueeze", "view", "reshape") and made.receiver:
                yield from mend("give both the same shape", editing.reduced_to(made, made.receiver))
            for position, method in (column, "squeeze"), (1 - column, "unsqueeze"):
                yield from mend(
                    "give both the same shape", editing.followed_by(code.of(nodes[position]), f".{method}(-1)")
                )
