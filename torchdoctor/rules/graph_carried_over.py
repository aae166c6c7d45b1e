"""A tensor from an earlier step is used again while still tied to that step's graph.

## Why it matters
The first step works. The second fails with "Trying to backward through the graph a second time". `retain_graph=True`
silences that, and makes every step slower and larger than the last.

## Example
    output, self.state = self.rnn(x, self.state)

## Instead
    output, state = self.rnn(x, self.state)
    self.state = state.detach()
"""

import ast
from collections.abc import Iterator

from torchdoctor.records.device import Unregistered
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.records.gradient import CarriedGraph
from torchdoctor.rules import rule
from torchdoctor.source import editing
from torchdoctor.source.code import LOOPS, code_at
from torchdoctor.source.editing import mend


@rule(Family.GRADIENT)
def graph_carried_over(evidence: Evidence) -> Iterator[Fault]:
    unregistered = {stray.holder.path for stray in evidence.of(Unregistered)}
    for carried in evidence.of(CarriedGraph):
        if carried.shared:
            yield Fault(
                "backward goes through a graph that an earlier backward has freed",
                at=carried.stored,
                label="the two losses share part of their graph",
                related=(Related(carried.freed, "this one frees it"),),
                help="add the losses and call backward once, or `.detach()` what the second should not train",
                for_any_input=True,
            )
        elif not any(f".{carried.holder}".endswith(f".{path}") for path in unregistered):
            yield Fault(
                f"{f'`{carried.holder}`' if carried.holder else 'a tensor'} carries an old graph into the next step",
                at=carried.stored or carried.struck,
                label="computed once, from parameters" if carried.from_init else "kept with its graph",
                notes=("the second backward fails, because that graph has been freed or its weights have changed",),
                related=(
                    Related(carried.struck, "the next step uses it here"),
                    Related(carried.freed, "this backward frees its graph"),
                ),
                help="compute it in forward" if carried.from_init else "keep its `.detach()` instead",
                mends=() if carried.from_init else _detached(carried),
                for_any_input=True,
            )


def _detached(carried: CarriedGraph) -> Iterator[Mend]:
    """Only once this step has no more use for the state, or its gradient would be cut too."""
    for code in code_at(carried.stored):
        if not (pair := code.assigned):
            continue
        stores = (each for each in pair[0].within(ast.Name, ast.Attribute) if isinstance(each.node.ctx, ast.Store))
        names = [each.text for each in stores if each.holds(code) or pair[1].reads(each.path)]
        backwards = [call.statement for call in code.scope.calls("backward") if call.span > code.span]
        last = backwards[0] if backwards else [code.statement, *code.around(*LOOPS)][-1]
        if not names or (
            not backwards and any(read.span.line > last.span.end_line for read in code.scope.reads(names[0]))
        ):
            continue
        apart = ", ".join(names), ", ".join(f"{name}.detach()" for name in names)
        for targets, values in apart, (names[0], f"tuple(part.detach() for part in {names[0]})"):
            yield from mend("detach the state", editing.after(last, f"{targets} = {values}"), keeps=Keeps.OUTPUTS)
