"""How code uses a name, which tells what kind of value it expects."""

import ast
import math
from typing import TypeAlias

from torchdoctor.source import syntax

_ITERATING = {"len", "enumerate", "zip", "list", "tuple", "sum", "reversed", "sorted", "prod", "pairwise"}
_LIBRARIES = {"F", "torch", "nn", "np", "math"}  # `F.pad` is no use of an argument `pad`
Names: TypeAlias = "str | tuple[Names, ...]"


class Uses:
    """How a name is used in some code: bare, as an attribute, or as a string key."""

    def __init__(self, name: str, tree: ast.AST, until_rebound: bool = False) -> None:
        self.called = self.called_bare = self.iterated = self.stored = self.optional = self.indexed = False
        self.may_be_tuple = False
        self.length = 0
        self.unpacked_into: list[Names] = []
        self.compared_with: list[object] = []
        self.equal_to: list[int] = []
        self.attributes: dict[str, None] = {}
        self.keys: dict[str, None] = {}
        others = 0
        stores = (
            n.lineno
            for n in ast.walk(tree)
            if isinstance(n, ast.Name) and n.id == name and not isinstance(n.ctx, ast.Load)
        )
        last = min(stores, default=math.inf) if until_rebound else math.inf
        self._asserted = {node.test for node in ast.walk(tree) if isinstance(node, ast.Assert)}
        for parent in (node for node in ast.walk(tree) if getattr(node, "lineno", 0) <= last):
            match parent:
                case ast.Call(func=ast.Attribute(value=holder, attr="get"), args=[ast.Constant(value=str(key)), *rest]):
                    self.keys |= {key: None} if _refers_to(holder, name) and not rest else {}
            for child in ast.iter_child_nodes(parent):
                if _refers_to(child, name) and isinstance(getattr(child, "ctx", None), ast.Load):
                    others += not self._note(parent, child)
        self.stored_only = self.stored and not others

    def _note(self, parent: ast.AST, use: ast.AST) -> bool:
        match parent:
            case ast.Call(func=function, args=arguments) if function is use:
                self.called = True
                self.called_bare |= not arguments
            case ast.Call(func=function) if syntax.last_name(function) in _ITERATING:
                self.iterated = True
            case ast.Call(func=ast.Name(id="isinstance"), args=[_, ast.Name(id="tuple")]):
                self.may_be_tuple = True
            case ast.Subscript(value=value, slice=ast.Constant(value=str(key))) if value is use:
                self.keys[key] = None
            case ast.Subscript(value=value, slice=index) if value is use:
                self.iterated = True
                if isinstance(index, ast.Constant) and isinstance(index.value, int):
                    self.indexed = True
                    self.length = max(self.length, index.value + 1 if index.value > 1 else 0)
            case ast.For(iter=value) | ast.comprehension(iter=value) | ast.Starred(value=value) if value is use:
                self.iterated = True
            case ast.BinOp(op=ast.Add(), left=ast.List()) | ast.BinOp(op=ast.Add(), right=ast.List()):
                self.iterated = True
            case ast.Assign(targets=[ast.Tuple(elts=parts)]):
                self.iterated, self.length = True, len(parts)
                self.unpacked_into = [_names_in(part) for part in parts]
            case ast.Assign(targets=[ast.Attribute()]):
                self.stored = True
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                self.optional |= parent not in self._asserted
            case ast.Compare(ops=[ast.Eq()], comparators=[ast.Constant(value=int(number))]):
                self.equal_to.append(number)
            case ast.Compare(comparators=[ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items)]):
                self.compared_with += [item.value for item in items if isinstance(item, ast.Constant) and item.value]
            case ast.Compare(comparators=[other]):
                texts = (node.value for node in ast.walk(other) if isinstance(node, ast.Constant))
                self.compared_with += [text for text in texts if isinstance(text, str)]
            case ast.Attribute(attr=attribute):
                self.attributes[attribute] = None
            case _:
                return False
        return True


def _names_in(target: ast.expr) -> Names:
    return tuple(map(_names_in, target.elts)) if isinstance(target, ast.Tuple) else syntax.last_name(target)


def _refers_to(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and node.slice.value == name
    return syntax.last_name(node) == name and (isinstance(node, ast.Name) or syntax.root_name(node) not in _LIBRARIES)
