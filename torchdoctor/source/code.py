"""An expression or a statement of the user's, with what a mend needs to know of its surroundings."""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchdoctor.records.common import Span
from torchdoctor.source import reading, syntax

LOOPS = (ast.For, ast.While)
_PRIMARY = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.List, ast.ListComp, ast.Dict, ast.DictComp)


@dataclass(frozen=True)
class Code:
    file: str
    node: Any

    def of(self, node: ast.AST) -> "Code":
        return Code(self.file, node)

    @property
    def span(self) -> Span:
        node = self.node
        return reading.span(self.file, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)

    @property
    def text(self) -> str:
        return text_of(self.span)

    @property
    def as_operand(self) -> str:
        """Its text, safe before a dot."""
        return self.text if isinstance(self.node, _PRIMARY) else f"({self.text})"

    @property
    def path(self) -> str | None:
        """`a.b.c`, if that is all there is."""
        return syntax.dotted(self.node)

    @property
    def parent(self) -> "Code":
        return self.of(_parents(self.file).get(self.node, self.node))

    def around(self, *kinds: type) -> Iterator["Code"]:
        """Innermost first, as far out as its own function."""
        code = self
        while not isinstance(code.node, ast.Module):
            code = code.parent
            if isinstance(code.node, kinds):
                yield code
            if isinstance(code.node, syntax.FUNCTIONS):
                return

    @property
    def statement(self) -> "Code":
        return self if isinstance(self.node, ast.stmt) else next(self.around(ast.stmt))

    @property
    def scope(self) -> "Code":
        return next(self.around(*syntax.FUNCTIONS, ast.Module), self)

    @property
    def module(self) -> "Code":
        return self.of(reading.tree_or_empty(self.file))

    @property
    def block(self) -> list["Code"]:
        """Its statement, and those beside it."""
        statement = self.statement
        lists = (value for _, value in ast.iter_fields(statement.parent.node) if isinstance(value, list))
        return [self.of(node) for node in next(nodes for nodes in lists if statement.node in nodes)]

    @property
    def this(self) -> str | None:
        """What the method that it is in calls its object."""
        function = self.scope
        is_method = isinstance(function.node, syntax.FUNCTIONS) and isinstance(function.parent.node, ast.ClassDef)
        return function.node.args.args[0].arg if is_method and function.node.args.args else None

    def within(self, *kinds: type) -> Iterator["Code"]:
        """In the order of the text, itself included."""
        nodes: list[Any] = [node for node in ast.walk(self.node) if isinstance(node, kinds)]
        return map(self.of, sorted(nodes, key=lambda node: (node.lineno, node.col_offset)))

    def calls(self, *names: str) -> list["Code"]:
        return [call for call in self.within(ast.Call) if call.callee in names]

    def holds(self, other: "Code") -> bool:
        return any(node is other.node for node in ast.walk(self.node))

    @property
    def callee(self) -> str:
        """The last name of what it calls, or nothing if it is no call."""
        return syntax.last_name(self.node.func) if isinstance(self.node, ast.Call) else ""

    @property
    def receiver(self) -> "Code | None":
        """`x` of `x.relu()`. Neither a module's function nor a layer of `self` has one."""
        if not (isinstance(self.node, ast.Call) and isinstance(self.node.func, ast.Attribute)):
            return None
        owner = self.of(self.node.func.value)
        is_module = owner.path is not None and owner.path.partition(".")[0] in imports(self.file)
        return None if is_module or (owner.path and owner.path == self.this) else owner

    @property
    def operands(self) -> list["Code"]:
        """Of a call, so that `x.softmax(1)` and `F.softmax(x, 1)` have the same."""
        arguments = self.node.args if isinstance(self.node, ast.Call) else []
        return [*filter(None, [self.receiver]), *map(self.of, arguments)]

    def argument(self, position: int | None, name: str = "") -> "Code | None":
        keywords = self.node.keywords if isinstance(self.node, ast.Call) else []
        named = (self.of(keyword.value) for keyword in keywords if keyword.arg == name)
        return next(named, None) or (None if position is None else next(iter(self.operands[position:]), None))

    @property
    def assigned(self) -> "tuple[Code, Code] | None":
        """The one target of its statement, and the value."""
        match self.statement.node:
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                return self.of(target), self.of(value)
        return None

    @property
    def value(self) -> "Code":
        """What a variable or an attribute of `self` was last set to. Anything else is its own value."""
        if isinstance(self.node, ast.Attribute) and self.path == f"{self.this}.{self.node.attr}":
            found = self.scope.parent.assignments(self.path)
        elif isinstance(self.node, ast.Name):
            line = self.statement.node.lineno
            found = [each for each in self.scope.assignments(self.node.id) if each.statement.node.lineno < line]
        else:
            found = []
        return found[-1] if found else self

    def assignments(self, path: str | None) -> list["Code"]:
        """The values that this name is given in here."""
        pairs = filter(None, (each.assigned for each in self.within(ast.Assign, ast.AnnAssign)))
        return [value for target, value in pairs if path and target.path == path]

    def reads(self, path: str | None) -> list["Code"]:
        named = self.within(ast.Name, ast.Attribute)
        return [each for each in named if isinstance(each.node.ctx, ast.Load) and each.path == path]


def code_at(at: Span | None) -> Iterator[Code]:
    """The smallest code that covers a span, if any does. Where Python gives only lines, the line's statement."""
    if at is None:
        return
    end = (at.end_line or at.line, at.end_column)
    nodes = (node for node in _parents(at.file) if isinstance(node, ast.expr | ast.stmt))
    near = [Code(at.file, node) for node in nodes if node.lineno <= at.line <= (node.end_lineno or 0)]
    if at.column:
        near = [c for c in near if (c.span.line, c.span.column) <= (at.line, at.column) and _end(c.span) >= end]
    else:
        near = [code for code in near if isinstance(code.node, ast.stmt)]
    yield from near[-1:]


def calls_at(at: Span | None) -> Iterator[Code]:
    """The call there; or, where only the line is known, each of its calls."""
    for code in code_at(at):
        if isinstance(code.node, ast.Call):
            yield code
        elif at and not at.column and not hasattr(code.node, "body"):
            yield from code.within(ast.Call)


def text_of(at: Span) -> str:
    rows = list(reading.lines(at.file)[at.line - 1 : at.end_line])
    rows[-1] = rows[-1][: at.end_column - 1]
    return "\n".join(rows)[at.column - 1 :]


@functools.cache
def imports(file: str) -> dict[str, tuple[str, ast.stmt]]:
    """Each name that an import binds: what it stands for, and the statement."""
    found: dict[str, tuple[str, ast.stmt]] = {}
    for node in ast.walk(reading.tree_or_empty(file)):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.ImportFrom):
                found.setdefault(name, (f"{'.' * node.level}{node.module or ''}.{alias.name}", node))
            elif isinstance(node, ast.Import):
                found.setdefault(name, (alias.name if alias.asname else name, node))
    return found


def _end(at: Span) -> tuple[int, int]:
    return at.end_line, at.end_column


@functools.cache
def _parents(file: str) -> dict[ast.AST, ast.AST]:
    """Outer nodes come first."""
    return {child: node for node in ast.walk(reading.tree_or_empty(file)) for child in ast.iter_child_nodes(node)}
