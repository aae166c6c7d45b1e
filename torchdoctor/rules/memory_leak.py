"""Something holds more after every iteration: a list, a running total, or a buffer that keeps its graph.

## Why it matters
A tensor that requires a gradient keeps the whole graph behind it alive. Backward frees most of that, so the leak is
slow in training and fast in validation, and the run dies hours in. A collection of detached tensors, or one that
other code empties, is only a note.

## Example
    self.history.append(attention)

## Instead
    self.last_attention = attention.detach()
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.records.memory import Growth
from torchdoctor.records.units import count_of, format_size
from torchdoctor.rules import rule
from torchdoctor.source import editing
from torchdoctor.source.code import code_at
from torchdoctor.source.editing import mend

_HELP = {
    "collection": "keep only the last one, or store `.detach().cpu()` in a `deque(maxlen=...)`",
    "total": "add `.item()` or `.detach()` of it, which leaves the graph behind",
    "buffer": "update it from a `.detach()`ed value, or under `torch.no_grad()`",
}
_FOR_GRAPHS = "store `.item()` or `.detach().cpu()` of it, which leaves the graph behind"


@rule(Family.MEMORY)
def memory_leak(evidence: Evidence) -> Iterator[Fault]:
    by_line: dict[Span | None, list[Growth]] = defaultdict(list)
    for growth in evidence.of(Growth):
        by_line[growth.at].append(growth)
    for first, *others in by_line.values():
        idle = next((growth for growth in others if not growth.with_backward), None)
        notes = [f"the graph behind it grows by {count_of(first.nodes_per_step, 'node')} a step"] * bool(
            first.nodes_per_step
        )
        if idle and idle.bytes_per_step > first.bytes_per_step:
            notes.append(f"without backward, as in validation, it is {format_size(idle.bytes_per_step)} a step")
        if (budget := evidence.options.budget) and first.steps and first.bytes_per_step:
            last = first.steps + (budget - first.peak) // first.bytes_per_step + 1
            notes.append(f"at this rate the budget of {format_size(budget)} runs out at step {max(last, 1):,}")
        grows = f"{format_size(first.bytes_per_step)} more" if first.bytes_per_step else "one more graph"
        yield Fault(
            f"`{first.holder}` {'keeps every graph alive' if first.nodes_per_step else 'grows with every step'}",
            at=first.at,
            label=f"{grows} after each step",
            notes=tuple(notes),
            related=(Related(first.emptied, "it is emptied here, if that gets called"),),
            help=_FOR_GRAPHS if first.kind == "collection" and first.steps else _HELP[first.kind],
            severity=Severity.WARNING if first.nodes_per_step and not first.emptied else Severity.NOTE,
            mends=_detached(first.at),
        )


def _detached(at: Span | None) -> Iterator[Mend]:
    """`detach` comes first, since code that has not run may need a tensor."""
    for code in code_at(at):
        statement = code.statement.node
        if code.callee in ("append", "add", "extend") and len(code.operands) == 2:
            kept = code.operands[1]
        elif isinstance(statement, ast.AugAssign | ast.Assign):
            kept = code.of(statement.value)
        else:
            continue
        for method in ("detach",) if isinstance(statement, ast.Assign) else ("detach", "item"):
            yield from mend(f"keep its `.{method}()`", editing.followed_by(kept, f".{method}()"), keeps=Keeps.LOSSES)
