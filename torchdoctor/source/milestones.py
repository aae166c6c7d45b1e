"""The validations and saves that lie ahead of a training step, and what stands between: tests, and loops to leave."""

import ast
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torchdoctor.records.common import Span
from torchdoctor.source import mentions, reading, syntax
from torchdoctor.source.code import LOOPS, Code, imports

Kind = Literal["validation", "save"]
_EVALUATING = {"eval", "no_grad", "inference_mode"}
_SAVING = {"save_file", "save_model", "save_pretrained", "save_state"}
_OF_TORCH = {"train", "eval", "step"}  # methods that are torch's own, whatever the script defines by that name


@dataclass(frozen=True)
class Gate:
    """A test that must come out one way."""

    test: Code
    wanted: bool


@dataclass(frozen=True)
class Milestone:
    kind: Kind
    statement: Code
    gates: tuple[Gate, ...]
    loops_to_leave: int
    is_certain: bool  # a call of a model may be for anything


class Route:
    """`stack` is where the script is, innermost first. `models` are the names of the variables that hold one."""

    def __init__(self, stack: Sequence[Span], files: Iterable[str], models: Collection[str]) -> None:
        self._models, self._functions = models, defaultdict(list)
        self.counters: set[str] = set()
        for file in files:
            for code in Code(file, reading.tree_or_empty(file)).within(*syntax.FUNCTIONS, ast.For, ast.AugAssign):
                if isinstance(code.node, syntax.FUNCTIONS):
                    self._functions[code.node.name].append(code)
                else:
                    self.counters.update(map(syntax.last_name, ast.walk(code.node.target)))
        self._running = [statement for place in stack for statement in nest_at(place)]
        self.loops = [statement for statement in self._running if isinstance(statement.node, LOOPS)]
        self._opened: set[tuple[Code, bool]] = set()
        stretches = [list(map(loop.of, loop.node.body)) for loop in self.loops]
        outside = self._running[self._running.index(self.loops[-1]) :] if self.loops else self._running
        stretches.append([later for statement in outside for later in _after(statement)])
        found = (each for count, stretch in enumerate(stretches) for each in self._walk(stretch, (), count))
        kept, with_flags = (each for each in found if each.gates or each.loops_to_leave), functools.cache(_with_flags)
        self.milestones = [replace(each, gates=sum(map(with_flags, each.gates), ())) for each in kept]

    def _walk(self, block: Iterable[Code], gates: tuple[Gate, ...], leaving: int) -> Iterator[Milestone]:
        for statement in block:
            node = statement.node
            if statement in self.loops or isinstance(node, syntax.DEFINITIONS):
                continue
            if not isinstance(node, ast.If):
                yield from self._within(statement, gates, leaving)
                continue
            test = statement.of(node.test)
            is_open = statement in self._running  # as for a step that accumulates
            for branch, wanted in (node.body, True), (node.orelse, False):
                parts = list(map(statement.of, branch))
                if is_open or not any(part.calls("backward") for part in parts):
                    yield from self._walk(parts, gates if is_open else (*gates, Gate(test, wanted)), leaving)
            if isinstance(node.body[-1], ast.Continue | ast.Return) and not node.orelse:
                gates = *gates, Gate(test, False)

    def _within(self, statement: Code, gates: tuple[Gate, ...], leaving: int) -> Iterator[Milestone]:
        children = list(map(statement.of, ast.iter_child_nodes(statement.node)))
        blocks = [child for child in children if isinstance(child.node, ast.stmt)]
        heads = (child for child in children if isinstance(child.node, ast.expr | ast.withitem))
        for call in (call for head in heads for call in head.within(ast.Call)):
            if _saves(call) and not (call.callee in _SAVING and call.callee in self._functions):
                yield Milestone("save", statement, gates, leaving, True)
            elif call.callee in self._models or _evaluates(call):
                yield Milestone("validation", statement, gates, leaving, _evaluates(call))
            elif not (isinstance(call.node.func, ast.Attribute) and call.callee in _OF_TORCH):
                for function in self._functions.get(call.callee, ()):
                    if (function, bool(gates)) not in self._opened:
                        self._opened.add((function, bool(gates)))
                        yield from self._walk(map(function.of, function.node.body), gates, leaving)
        yield from self._walk(blocks, gates, leaving)


def _saves(call: Code) -> bool:
    root, _, rest = (syntax.dotted(call.node.func) or "").partition(".")
    return call.callee in _SAVING or f"{imports(call.file).get(root, [''])[0]}.{rest}".strip(".") == "torch.save"


def _evaluates(call: Code) -> bool:
    return call.callee in _EVALUATING and not call.node.args  # Python's own `eval` takes one


def _with_flags(gate: Gate) -> tuple[Gate, ...]:
    """After the tests whose results it reads from variables."""
    values = (name.value for name in gate.test.within(ast.Name))
    return *(Gate(each, gate.wanted) for each in values if isinstance(each.node, ast.Compare | ast.BoolOp)), gate


def nest_at(place: Span) -> list[Code]:
    """The statements around a line in its own function, innermost first."""
    around = mentions.statements_around(place)
    start = max((n + 1 for n, node in enumerate(around) if isinstance(node, syntax.DEFINITIONS)), default=0)
    return [Code(place.file, node) for node in reversed(around[start:])]


def _after(statement: Code) -> list[Code]:
    block = statement.block
    return block[block.index(statement) + 1 :]


def exit_of(loop: Code) -> int | None:
    """The line that follows it. None if its function ends with it."""
    statements = (each for each in (loop, *loop.around(ast.stmt)) if not isinstance(each.node, syntax.FUNCTIONS))
    return next((later.node.lineno for each in statements for later in _after(each)), None)
