"""A file as a flat list of statements, from which `check` runs only those that a model needs.

Branches become guarded statements. A loop or a call of the file's own function also gets a *preview*: its body, once,
in a scope of its own. That is how a model built in `main()` and called in a training loop is reached without either.
"""

import ast
import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from torchdoctor.source import effects, syntax

MAX_PREVIEW_DEPTH = 4
MAX_PREVIEW_STATEMENTS = 5000
FIRST_ITEM = "first@item"  # a function that whoever runs a preview provides


@dataclass(eq=False)
class Scope:
    parent: "Scope | None" = None
    function: str | None = None  # whose preview this is, or is inside

    def chain(self) -> Iterator["Scope"]:
        yield self
        if self.parent:
            yield from self.parent.chain()


Variable = tuple[Scope, str]
Guards = tuple[tuple["Statement", bool], ...]  # each `if` test above a statement, and the outcome that leads to it
Node = TypeVar("Node", bound=ast.AST)


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    position: int
    scope: Scope  # where it reads
    home: Scope  # where it binds: another scope when it passes an argument
    guards: Guards
    hazard: str | None
    binds: set[str] = field(default_factory=set)

    @property
    def is_simple(self) -> bool:
        return isinstance(self.node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr)

    @property
    def is_import(self) -> bool:
        return any(isinstance(node, ast.Import | ast.ImportFrom) for node in syntax.run_now(self.node))


class Program:
    def __init__(self, tree: ast.Module) -> None:
        self.top = Scope()
        self.statements: list[Statement] = []
        self.functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
        self._hazards = effects.Hazards(tree)
        self._writers: dict[Variable, list[Statement]] = defaultdict(list)
        self._previewed: set[str] = set()
        self._parser_of: dict[str, str] = {}  # by the name of one of its groups
        self._add_block(tree.body, self.top, (), 0)
        for name, function in self.functions.items():
            if name not in self._previewed:
                self._preview_call(function, ast.Call(ast.Name(name), [], []), self.top, (), 0)

    @property
    def end(self) -> int:
        return len(self.statements)

    def variable(self, name: str, scope: Scope, position: int) -> Variable:
        """What a name means at this point."""
        for candidate in scope.chain():
            writers = self._writers.get((candidate, name))
            if writers and writers[0].position < position:
                return candidate, name
        return self.top, name

    def writers(self, name: str, scope: Scope, position: int) -> list[Statement]:
        """The statements that gave a name its value at this point, back to the last that replaced it outright."""
        writers = self._writers.get(self.variable(name, scope, position), [])
        found = []
        for index in range(bisect.bisect_left(writers, position, key=lambda writer: writer.position) - 1, -1, -1):
            found.append(writer := writers[index])
            replaces = name in writer.binds and not isinstance(writer.node, ast.Import | ast.For | ast.While)
            if replaces and not writer.guards and not writer.hazard:
                break
        return found[::-1]

    def later_writers(self, variable: Variable, position: int) -> list[Statement]:
        return [writer for writer in self._writers.get(variable, []) if writer.position > position]

    def needs(self, node: ast.AST, scope: Scope, position: int, calls: bool = True) -> list[Statement]:
        """What must run before this node can, in order. Without `calls`, no function is taken to be called."""
        found: dict[Statement, bool] = {}  # and whether it is taken to be called
        pending = [(node, scope, position, calls)]
        while pending:
            current, current_scope, at, called = pending.pop()
            writers = [w for name in syntax.names_read_now(current) for w in self.writers(name, current_scope, at)]
            # A decorator runs as soon as what it decorates is defined.
            decorators = [] if called else syntax.decorators_in(current)
            pending += [(decorator, current_scope, at, True) for decorator in decorators]
            for name in syntax.names_read_later(current) if called else ():
                writers += self.writers(name, current_scope, position) or self.writers(name, current_scope, self.end)
            for writer in writers:
                for statement in (writer, *(guard for guard, _ in writer.guards)):
                    runs = called or not isinstance(statement.node, syntax.DEFINITIONS)
                    if statement not in found or (runs and not found[statement]):
                        found[statement] = runs
                        if not statement.hazard:
                            pending.append((statement.node, statement.scope, statement.position, runs))
        return in_order(set(found))

    def _add(self, node: ast.stmt, scope: Scope, guards: Guards, home: Scope | None = None) -> Statement:
        hazard = None if isinstance(node, syntax.DEFINITIONS) else self._hazards.of(node)
        statement = Statement(node, self.end, scope, home or scope, guards, hazard, syntax.bound_names(node))
        self.statements.append(statement)
        for name in statement.binds:
            self._writers[statement.home, name].append(statement)
        if parser := effects.parser_grouped_by(node):
            self._parser_of |= dict.fromkeys(statement.binds, self._parser_of.get(parser, parser))
        changed = set() if isinstance(node, syntax.DEFINITIONS) else effects.changed_names(node) - statement.binds
        for name in changed | {self._parser_of[group] for group in changed & self._parser_of.keys()}:
            variable = self.variable(name, scope, statement.position)
            writers = self._writers.get(variable)
            # A preview must not change what lies outside it, and calling into a library does not change the library.
            if writers and variable[0] is scope and not (writers[0].is_import and isinstance(node, ast.Expr | ast.For)):
                writers.append(statement)
        return statement

    def _add_block(self, block: list[ast.stmt], scope: Scope, guards: Guards, depth: int) -> None:
        for node in (part for whole in block for part in syntax.single_imports(whole)):
            if isinstance(node, ast.If):
                self._add_branches(node, scope, guards, depth)
            elif isinstance(node, ast.With | ast.Try) and (self._hazards.of(node) or _binds_nothing(node)):
                self._add_block(node.body, scope, guards, depth)
            elif isinstance(node, ast.For | ast.While):
                self._preview_loop(node, scope, guards, depth)
                if not any(isinstance(inner, ast.Return | ast.Yield) for inner in syntax.run_now(node)):
                    self._add(node, scope, guards)
            elif parts := _split(node):
                self._add_block(parts, scope, guards, depth)
            elif isinstance(node, ast.Return):
                self._add_block([_located(ast.Expr(node.value), node)] if node.value else [], scope, guards, depth)
            elif not isinstance(node, ast.Global | ast.Nonlocal | ast.Break | ast.Continue | ast.Delete | ast.Assert):
                for call in list(syntax.plain_calls(node))[::-1]:
                    if isinstance(call.func, ast.Name) and call.func.id in self.functions:
                        self._preview_call(self.functions[call.func.id], call, scope, guards, depth)
                self._add(node, scope, guards)

    def _add_branches(self, node: ast.If, scope: Scope, guards: Guards, depth: int) -> None:
        if _is_main_test(node.test):
            self._add_block(node.body, scope, guards, depth)
            return
        test = self._add(assignment(f"if@{self.end}", node.test), scope, guards)
        self._add_block(node.body, scope, (*guards, (test, True)), depth)
        self._add_block(node.orelse, scope, (*guards, (test, False)), depth)

    def _may_preview(self, depth: int) -> bool:
        return depth < MAX_PREVIEW_DEPTH and self.end < MAX_PREVIEW_STATEMENTS

    def _preview_loop(self, loop: ast.For | ast.While, outer: Scope, guards: Guards, depth: int) -> None:
        if not self._may_preview(depth):
            return
        scope = Scope(outer, outer.function)
        if isinstance(loop, ast.For):
            first = ast.Call(ast.Name(FIRST_ITEM, ast.Load()), [loop.iter], [])
            self._add(_located(ast.Assign([loop.target], first), loop.iter), scope, guards)
        self._add_block(loop.body, scope, guards, depth)

    def _preview_call(
        self, function: ast.FunctionDef, call: ast.Call, outer: Scope, guards: Guards, depth: int
    ) -> None:
        if not self._may_preview(depth) or outer.function == function.name:
            return
        self._previewed.add(function.name)
        scope, signature = Scope(self.top, function.name), function.args
        positional = [argument.arg for argument in (*signature.posonlyargs, *signature.args)]
        values: dict[str, ast.expr | None] = dict.fromkeys(positional)
        values |= zip(positional[::-1], signature.defaults[::-1], strict=False)
        values |= zip((argument.arg for argument in signature.kwonlyargs), signature.kw_defaults, strict=True)
        if not any(isinstance(argument, ast.Starred) for argument in call.args):
            values |= zip(positional, call.args, strict=False)
        values |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        for name, value in values.items():
            unknown = _located(ast.Name(f"{name}@unknown", ast.Load()), function)
            self._add(assignment(name, value or unknown), outer, guards, home=scope)
        self._add_block(function.body, scope, guards, depth + 1)


def in_order(statements: Iterable[Statement]) -> list[Statement]:
    return sorted(statements, key=lambda statement: statement.position)


def assignment(name: str, value: ast.expr) -> ast.stmt:
    return _located(ast.Assign([ast.Name(name, ast.Store())], value), value)


def _located(node: Node, like: ast.AST) -> Node:
    return ast.fix_missing_locations(ast.copy_location(node, like))


def _split(node: ast.stmt) -> list[ast.stmt]:
    """`a, b = f(), g()` as two statements, so that each can run without the other."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            is_plain = len(names) == len(values) and not any(isinstance(n, ast.Starred) for n in (*names, *values))
            swaps = any(
                syntax.bound_names(name) & syntax.names_read_now(later)
                for position, name in enumerate(names)
                for later in values[position + 1 :]
            )
            if is_plain and not swaps:
                return [_located(ast.Assign([name], part), part) for name, part in zip(names, values, strict=True)]
    return []


def _binds_nothing(node: ast.With | ast.Try) -> bool:
    return isinstance(node, ast.With) and not any(item.optional_vars for item in node.items)


def _is_main_test(test: ast.expr) -> bool:
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")
