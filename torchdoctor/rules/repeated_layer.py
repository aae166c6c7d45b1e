"""A list of layers holds the same one several times.

## Why it matters
`[Block()] * 6` builds one block. All six entries share its weights, so the model has a sixth of the capacity that it
seems to. It is a note where a branch chooses the sharing, or the layer has a name of its own. A loop that calls one
layer again and again, as ALBERT's does, is not reported.

## Example
    nn.Sequential(*[Block(width)] * depth)

## Instead
    nn.Sequential(*[Block(width) for _ in range(depth)])
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Layer, Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.fixes import Mend
from torchdoctor.rules import _intent, rule
from torchdoctor.source import editing
from torchdoctor.source.code import code_at
from torchdoctor.source.editing import mend, ref


@dataclass(frozen=True)
class RepeatedLayer(Observation):
    layer: Layer
    listed: Span | None
    count: int
    has_own_name: bool


@rule(Family.DATAFLOW)
def repeated_layer(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(RepeatedLayer):
        yield Fault(
            f"{seen.count} entries of this list are one `{seen.layer.kind}`, and share its weights",
            at=seen.listed,
            related=(Related(seen.layer.built, "it is built once, here"),),
            help="build a new one for each entry, or use `copy.deepcopy`",
            severity=Severity.WARNING,
            meant=_intent.of_repeated(seen.listed, seen.has_own_name),
            mends=_one_for_each(seen.listed),
        )


def _one_for_each(at: Span | None) -> Iterator[Mend]:
    caution = "an old checkpoint gives every entry the same weights"
    for product in (each for code in code_at(at) for each in code.within(ast.BinOp)):
        match product.node:
            case ast.BinOp(ast.List([item]), ast.Mult(), count) | ast.BinOp(count, ast.Mult(), ast.List([item])):
                layer = product.of(item)
                fresh = layer.text if layer.callee else f"{ref('copy.deepcopy')}({layer.text})"
                edits = editing.replaced(product, f"[{fresh} for _ in range({product.of(count).text})]")
                yield from mend("build one for each entry", edits, caution=caution)
