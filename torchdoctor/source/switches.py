"""Flags that turn autograd off for a part of a model, and do nothing else."""

import ast
from collections.abc import Iterator

from torchdoctor.records.common import Span
from torchdoctor.source import mentions, syntax

_OF_TORCH = ("training", "requires_grad", "is_cuda")


def is_switched(cut: Span) -> bool:
    """A flag that turns on a whole feature does not count: the cut may be a slip inside it."""
    tests = (test.operand if isinstance(test, ast.UnaryOp) else test for test in _tests(cut))
    return any(flag and flag not in _OF_TORCH for flag in map(syntax.last_name, tests))


def _tests(cut: Span) -> Iterator[ast.expr]:
    around = mentions.statements_around(cut)
    functions = [node for node in around if isinstance(node, syntax.FUNCTIONS)]
    for node in around:
        if isinstance(node, ast.If):
            alone = [branch[0] for branch in (node.body, node.orelse) if len(branch) == 1 and branch[0] in around]
            if any(_only_detaches(only) or (isinstance(only, ast.With) and node.orelse) for only in alone):
                yield node.test
        elif isinstance(node, ast.With) and functions:
            yield from _choosing(node, functions[-1])
        elif isinstance(node, ast.Assign) and isinstance(choice := node.value, ast.IfExp):
            yield from (choice.test for arm in (choice.body, choice.orelse) if _only_detaches(arm))


def _only_detaches(node: ast.AST) -> bool:
    value = node.value if isinstance(node, ast.Assign) else node
    return isinstance(value, ast.Call) and (syntax.dotted(value.func) or "").endswith(".detach")


def _choosing(block: ast.With, function: ast.AST) -> Iterator[ast.expr]:
    """As in `set_grad_enabled(flag)`, or `no_grad if flag else nullcontext`, here or by way of a variable."""
    contexts = [item.context_expr for item in block.items]
    named = set(map(syntax.root_name, contexts))
    contexts += [n.value for n in ast.walk(function) if isinstance(n, ast.Assign) and named & syntax.bound_names(n)]
    for context in contexts:
        if isinstance(context, ast.IfExp) and "no_grad" in map(syntax.last_name, ast.walk(context)):
            yield context.test
        elif isinstance(context, ast.Call) and syntax.last_name(context.func) == "set_grad_enabled":
            yield from syntax.arguments_of(context)
