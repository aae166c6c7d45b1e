"""For a model that was built elsewhere: read from its source what watching its constructor would have shown."""

import ast
import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn

from torchdoctor.source import reading, syntax
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.tracing import containers, layers
from torchdoctor.worker.tracing.events import Origin
from torchdoctor.worker.tracing.sites import Site
from torchdoctor.worker.tracing.storages import facts

_REGISTERS = {"register_buffer", "register_parameter", "add_module", "register_module"}
_ADDS = {"append", "extend", "insert", "add_module", "update"}
_NAMES_A_DEVICE = re.compile(r"\bdevice=|\.cuda\(|\.to\((?!torch\.|dtype=|'cpu)")
_INTERNAL = set(vars(nn.Module())) - {"_modules", "_parameters", "_buffers"}


@dataclass
class _Assignment:
    """Where an attribute is set, and the expressions that make or fill its value."""

    file: str
    target: ast.expr
    function: ast.AST
    values: list[ast.expr] = field(default_factory=list)


def recover(model: nn.Module) -> None:
    _Recovery().visit(model, None)


class _Recovery:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._assignments: dict[type, dict[str, _Assignment]] = {}

    def visit(self, module: nn.Module, site: Site | None) -> None:
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        built = layers.record_construction(module, site, in_forward=False)
        assignments = self._assignments_of(type(module))
        literal = {name for name, made in assignments.items() if all(type(v) is ast.Constant for v in made.values)}
        _retarget(vars(module), literal)
        held = {name: value for name, value in vars(module).items() if name not in _INTERNAL}
        for registry in "_modules", "_parameters", "_buffers":
            held |= held.pop(registry)
        for name, value in held.items():
            made = assignments.get(name)
            if made:
                built.assigned[name] = _site(made.file, made.target)
            counts: Counter[str] = Counter()
            for part in _parts(value):
                if isinstance(part, nn.Module):
                    counts[kind := type(part).__name__] += 1
                    self.visit(part, _construction(made, kind, counts[kind]) if made else site)
                else:
                    self._place(part, made, site)

    def _place(self, tensor: torch.Tensor, made: _Assignment | None, site: Site | None) -> None:
        if id(tensor) in self._seen or nn.parameter.is_lazy(tensor):
            return
        self._seen.add(id(tensor))
        if made and any(_NAMES_A_DEVICE.search(ast.unparse(value)) for value in made.values):
            tensor.data = tensor.data.to(machine.kind)  # where its constructor would have put it, on this machine
        if made and made.values:
            site = _site(made.file, made.values[0])
        facts(tensor).origin = Origin("empty", site, made is not None, None)

    def _assignments_of(self, kind: type) -> dict[str, _Assignment]:
        if kind not in self._assignments:
            found = self._assignments[kind] = {}
            for base in kind.__mro__:
                for code in layers.own_code(base):
                    found.update({name: made for name, made in _assigned_in(code).items() if name not in found})
                for method in filter(inspect.isfunction, vars(base).values()):
                    if "__spec__" not in method.__globals__:  # sent by value: an import would have chosen anew
                        _retarget(method.__globals__)
        return self._assignments[kind]


def _retarget(namespace: dict[str, Any], literal: Container[str] = ()) -> None:
    """`device = "cuda" if torch.cuda.is_available() else "cpu"` was settled on the caller's machine."""
    for name, value in namespace.items():
        is_device = isinstance(value, str | torch.device) and re.fullmatch(r"(cpu|cuda|mps)(:\d+)?", str(value))
        if is_device and name not in literal:
            namespace[name] = machine.kind if isinstance(value, str) else torch.device(machine.kind)


def _parts(value: Any) -> Iterator[nn.Module | torch.Tensor]:
    """Torch's own containers are opened too, since what is in them was written in the same statement."""
    for item in containers.walk(value):
        if isinstance(item, nn.Sequential | nn.ModuleList | nn.ModuleDict) and layers.is_builtin(item):
            yield from _parts(list(item.children()))
        if isinstance(item, nn.Module | torch.Tensor):
            yield item


def _assigned_in(code: CodeType) -> dict[str, _Assignment]:
    file = code.co_filename
    functions = (node for node in ast.walk(reading.tree_or_empty(file)) if isinstance(node, ast.FunctionDef))
    function = next((f for f in functions if _first_line(f) == code.co_firstlineno), None)
    targets: dict[str, ast.expr] = {}
    values: dict[str, list[ast.expr]] = defaultdict(list)
    for node in ast.walk(function) if function else ():
        for name, target, value in _writes(node):
            values[name].append(value)
            if target and (name not in targets or target.lineno > targets[name].lineno):
                targets[name] = target
    return {name: _Assignment(file, target, function or target, values[name]) for name, target in targets.items()}


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def _writes(node: ast.AST) -> Iterator[tuple[str, ast.expr | None, ast.expr]]:
    """An attribute, where it is set if it is not merely added to, and what it is given."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=items)):
            for pair in zip(names, items, strict=False):
                yield from _writes(ast.Assign([pair[0]], pair[1]))
        case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
            if name := _attribute(target):
                yield name, target, value
            elif isinstance(target, ast.Subscript) and (name := _attribute(target.value)):
                yield name, None, value
        case ast.Call(func=ast.Attribute(value=owner, attr=method), args=[first, *rest]):
            if method in _REGISTERS and isinstance(first, ast.Constant) and rest and syntax.dotted(owner) == "self":
                yield str(first.value), node, rest[0]
            elif name := _attribute(owner):
                yield from ((name, None, value) for value in (first, *rest) if method in _ADDS)


def _attribute(node: ast.expr) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) and syntax.dotted(node.value) == "self" else None


def _construction(made: _Assignment, kind: str, number: int) -> Site:
    """The call that built the `number`th module of this kind, as near as the source can tell."""
    for nodes in made.values, [made.function]:
        calls = [n for node in nodes for n in ast.walk(node) if isinstance(n, ast.Call)]
        calls = sorted((c for c in calls if syntax.last_name(c.func) == kind), key=lambda c: (c.lineno, c.col_offset))
        if calls and (nodes is made.values or len(calls) == 1):
            return _site(made.file, calls[(number - 1) % len(calls)])
    return _site(made.file, made.values[0] if made.values else made.target)


def _site(file: str, node: ast.expr) -> Site:
    """A site is an instruction, so one is compiled that has this node's position."""
    code = compile(ast.Expression(ast.copy_location(ast.Name("_", ast.Load()), node)), file, "eval")
    return Site(code, 2, node.lineno)
