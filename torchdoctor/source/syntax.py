"""Small questions about syntax trees."""

import ast
import functools
from collections.abc import Iterator, Set

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def dotted(node: ast.AST) -> str | None:
    """`a.b.c`, if that is all there is."""
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def root_name(node: ast.AST) -> str | None:
    """`a`, of `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def run_now(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run with this one, outer before inner: all but the bodies of functions."""
    pending = [node]
    while pending:
        yield (current := pending.pop())
        if isinstance(current, FUNCTIONS):
            children: list[ast.AST] = [*current.decorator_list, current.args]
        else:
            children = [] if isinstance(current, ast.Lambda) else list(ast.iter_child_nodes(current))
        pending += children[::-1]


def plain_calls(node: ast.AST) -> Iterator[ast.Call]:
    """Calls whose arguments can be evaluated on their own: not those in a lambda or a comprehension."""
    pending = [node]
    while pending:
        current = pending.pop()
        if isinstance(current, ast.Call):
            yield current
        if not isinstance(current, (*DEFINITIONS, *_COMPREHENSIONS, ast.Lambda)):
            pending += list(ast.iter_child_nodes(current))[::-1]


def single_imports(node: ast.stmt) -> list[ast.stmt]:
    """`import gym, os` as two statements, so that a missing package does not take the other with it."""
    if isinstance(node, ast.Import) and len(node.names) > 1:
        return [ast.copy_location(ast.Import([name]), node) for name in node.names]
    return [node]


def bound_names(node: ast.AST) -> set[str]:
    """The names that running this binds in its own scope."""
    names: set[str] = set()
    pending = [node]
    while pending:
        current = pending.pop()
        if isinstance(current, DEFINITIONS):
            names.add(current.name)
        elif isinstance(current, ast.alias):
            names.add(current.asname or current.name.partition(".")[0])
        elif isinstance(current, ast.Name) and isinstance(current.ctx, ast.Store):
            names.add(current.id)
        elif not isinstance(current, (*_COMPREHENSIONS, ast.Lambda)):
            pending += ast.iter_child_nodes(current)
    return names


def bound_names_anywhere(tree: ast.Module) -> set[str]:
    """In any scope."""
    scopes = (node for node in ast.walk(tree) if isinstance(node, DEFINITIONS))
    return bound_names(tree).union(*(bound_names(statement) for scope in scopes for statement in scope.body))


@functools.lru_cache(maxsize=65536)
def names_read_now(node: ast.AST) -> Set[str]:
    names = {n.id for n in run_now(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    names |= {n.target.id for n in run_now(node) if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)}
    loops = [loop for n in run_now(node) if isinstance(n, _COMPREHENSIONS) for loop in n.generators]
    outside = {n.id for loop in loops for n in ast.walk(loop.iter) if isinstance(n, ast.Name)}
    return names - ({name for loop in loops for name in bound_names(loop.target)} - outside)


@functools.lru_cache(maxsize=65536)
def names_read_later(node: ast.AST) -> Set[str]:
    """The outer names that the functions defined here read when they are called."""
    names: set[str] = set()
    for function in run_now(node):
        if isinstance(function, (*FUNCTIONS, ast.Lambda)):
            body = function.body if isinstance(function.body, list) else [function.body]
            own = {argument.arg for argument in ast.walk(function.args) if isinstance(argument, ast.arg)}
            own = own.union(*map(bound_names, body))
            own -= {name for n in ast.walk(function) if isinstance(n, ast.Global) for name in n.names}
            names |= set().union(*map(names_read_now, body), *map(names_read_later, body)) - own
    return names


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def decorators_in(node: ast.AST) -> list[ast.expr]:
    return [each for inner in run_now(node) if isinstance(inner, DEFINITIONS) for each in inner.decorator_list]
