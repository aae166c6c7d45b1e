"""Move a counter of the script's forward, to the next value at which a test comes out as wanted."""

import ast
import copy
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from torchdoctor.source import syntax
from torchdoctor.source.milestones import Gate
from torchdoctor.worker import channel
from torchdoctor.worker.script import plans

HORIZON = 1_000_000
_COUNT = "_torchdoctor_count"


def advance(frame: FrameType, gate: Gate, counters: Collection[str]) -> Callable[[], None] | None:
    """Gives what puts it back. Call both from a trace function: only there can a frame's variables be written."""
    remainders = (each.node for each in gate.test.within(ast.BinOp) if isinstance(each.node.op, ast.Mod))
    divided = {node for remainder in remainders for node in ast.walk(remainder.left)}
    for counter in gate.test.within(ast.Name, ast.Attribute):
        if counter.path and (counter.node in divided or syntax.last_name(counter.node) in counters):
            with channel.tolerating():  # the test may make a call, or the counter be a property
                scope = frame.f_globals | dict(frame.f_locals)
                if type(now := plans.value_of(counter.node, scope)) is int:
                    holds = _as_a_function(gate.test.node, counter.path, scope)
                    due = next(count for count in range(now, now + HORIZON) if bool(holds(count)) == gate.wanted)
                    _add(frame, node := counter.node, ahead := due - now)
                    return lambda: _add(frame, node, -ahead)
    return None


def _as_a_function(test: ast.expr, path: str, scope: dict[str, Any]) -> Any:
    """Of the counter, without the conditions that do not read it."""

    class Reduced(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            if isinstance(node, ast.BoolOp):
                kept = [value for value in node.values if path in map(syntax.dotted, ast.walk(value))]
                node.values = kept * 2 if len(kept) == 1 else kept or node.values
            return ast.Name(_COUNT, ast.Load()) if syntax.dotted(node) == path else self.generic_visit(node)

    function: Any = ast.parse(f"lambda {_COUNT}: 0", mode="eval").body
    function.body = Reduced().visit(copy.deepcopy(test))
    return plans.value_of(ast.parse(ast.unparse(function), mode="eval").body, scope)


def _add(frame: FrameType, counter: ast.Name | ast.Attribute, amount: int) -> None:
    if isinstance(counter, ast.Attribute):
        owner = plans.value_of(counter.value, frame.f_globals | dict(frame.f_locals))
        setattr(owner, counter.attr, getattr(owner, counter.attr) + amount)
    else:
        scope = frame.f_locals
        (scope if counter.id in scope else frame.f_globals)[counter.id] += amount
